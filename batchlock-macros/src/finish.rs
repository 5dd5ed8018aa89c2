//! Checks that a function with `on_cancel = finish` has arguments which can move to another task.
//! The compiler would refuse the others too, but with no word of the option that is the cause.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::visit::{self, Visit};
use syn::{Error, FnArg, Generics, Ident, Lifetime, Result, Signature, Type};

/// Refuses an argument that borrows. Returns statements that compile only if the rest are `Send`.
pub(crate) fn check_arguments(signature: &Signature, private: &TokenStream) -> Result<TokenStream> {
    let mut statements = TokenStream::new();
    for input in &signature.inputs {
        let mut found =
            Findings { generics: &signature.generics, borrows: false, is_generic: false };
        found.visit_fn_arg(input);
        if found.borrows {
            let fix = match input {
                FnArg::Receiver(_) => "take `self: Arc<Self>`",
                FnArg::Typed(_) => "take an owned value, such as a `String`, a `Vec` or an `Arc`",
            };
            let message = format!(
                "`on_cancel = finish` needs arguments that are `Send + 'static`, since the body can \
                 outlive its caller; this one borrows, so {fix}"
            );
            return Err(Error::new_spanned(input, message));
        }
        if let FnArg::Typed(argument) = input
            && !found.is_generic
        {
            let ty = argument.ty.to_token_stream();
            let conditions = argument.attrs.iter().filter(|it| it.path().is_ident("cfg"));
            let check = quote_spanned!(ty.span()=> ::check_movable::<#ty>());
            statements.extend(quote!(#(#conditions)* #private #check;));
        }
    }
    Ok(statements)
}

struct Findings<'a> {
    generics: &'a Generics,
    borrows: bool,
    /// The type has a parameter or an `impl Trait`. The compiler's own error then says which bound
    /// to add.
    is_generic: bool,
}

impl Visit<'_> for Findings<'_> {
    fn visit_type(&mut self, ty: &Type) {
        match ty {
            // The lifetimes in these may belong to a function's own arguments.
            Type::FnPtr(_) | Type::TraitObject(_) => return,
            Type::ImplTrait(_) => return self.is_generic = true,
            Type::Reference(reference) => self.borrows |= reference.lifetime.is_none(),
            _ => {}
        }
        visit::visit_type(self, ty);
    }

    fn visit_receiver(&mut self, receiver: &syn::Receiver) {
        self.borrows |= matches!(receiver.kind, syn::ReceiverKind::Reference(_, None, _));
        visit::visit_receiver(self, receiver);
    }

    fn visit_ident(&mut self, name: &Ident) {
        self.is_generic |= self.generics.type_params().any(|parameter| parameter.ident == *name);
    }

    fn visit_lifetime(&mut self, lifetime: &Lifetime) {
        self.borrows |= lifetime.ident != "static";
    }
}
