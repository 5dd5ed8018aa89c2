//! The `#[locked]` attribute. Use it through the `batchlock` crate, which documents it.

#![warn(missing_docs, unreachable_pub)]

mod arguments;
mod duration;
mod expand;
mod finish;
mod keys;
mod options;
mod permit;
mod shape;
mod template;

use proc_macro::TokenStream;

#[expect(missing_docs, reason = "documented where batchlock re-exports it, so its examples run")]
#[proc_macro_attribute]
pub fn locked(options: TokenStream, item: TokenStream) -> TokenStream {
    expand::expand(options.into(), item.clone().into())
        .unwrap_or_else(|error| {
            // The function is emitted beside the error, so that editors and callers keep working.
            let mut tokens = error.into_compile_error();
            let item = proc_macro2::TokenStream::from(item);
            tokens.extend(quote::quote!(#[allow(unused_variables)] #item));
            tokens
        })
        .into()
}
