//! Writes the locked function.
//!
//! ```text
//! async fn f(id: u64) -> R {
//!     let gate = &gate();
//!     let body = pin!(Some(async move {
//!         let id = id;
//!         gate.enter(/* a request for the keys */).await;
//!         /* the original body */
//!     }));
//!     match gate.run(body).await { Ok(value) => value, Err(error) => /* R from error */ }
//! }
//! ```
//!
//! A blocking function is the same, with `block_on` in place of that last `.await`. With
//! `on_cancel = finish`, the body and `gate.run` are inside one more async block, which owns them.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::visit_mut::VisitMut;
use syn::{Block, Ident, Result, Type};

use crate::options::Options;
use crate::shape::{self, AfterBindings, Function};
use crate::{arguments, duration, finish, keys};

pub(crate) fn expand(options: TokenStream, item: TokenStream) -> Result<TokenStream> {
    let mut function: Function = syn::parse2(item)?;
    let options: Options = syn::parse2(options)?;
    let krate = &options.krate;
    let private = quote!(#krate::__private);
    let argument_checks = match options.finishes_on_cancel {
        Some(_) => finish::check_arguments(&function.signature, &private)?,
        None => TokenStream::new(),
    };
    let writer = Writer { private, output: function.output(), options: &options, argument_checks };
    let body = match (function.signature.asyncness, &options.blocking) {
        (_, Some(option)) => {
            function.check_blocking(option)?;
            writer.own_body(&mut function)?
        }
        (Some(_), None) => writer.own_body(&mut function)?,
        (None, None) => writer.fn_returning_a_future(&function)?,
    };
    let Function { attributes, visibility, signature, body: original } = function;
    let body = quote_spanned!(original.span()=> { #body });
    Ok(quote!(#(#attributes)* #visibility #signature #body))
}

struct Writer<'a> {
    options: &'a Options,
    private: TokenStream,
    output: Type,
    argument_checks: TokenStream,
}

impl Writer<'_> {
    fn own_body(&self, function: &mut Function) -> Result<TokenStream> {
        let Self { private, output, .. } = self;
        let mut names =
            function.attributes.iter().filter_map(|attribute| attribute.path().segments.last());
        let shares_arguments =
            names.any(|name| name.ident == "instrument" || name.ident == "locked");
        let arguments = arguments::rebind(&mut function.signature, shares_arguments);
        let (entry, body, value) = (self.entry()?, &function.body, hidden("value"));
        Ok(self.supervised(&quote! {
            // This never runs. It tells `?` and `return` the type to convert to.
            #[allow(unreachable_code, clippy::diverging_sub_expression)]
            if let #private::Some(#value) = #private::None::<#output> {
                return #value;
            }
            #arguments
            #entry
            #[allow(clippy::diverging_sub_expression, clippy::let_unit_value)]
            #[allow(clippy::let_with_type_underscore)]
            let #value: #output = #body;
            #[allow(unreachable_code)]
            #value
        }))
    }

    /// Locks a function that returns an async block, which is what `#[async_trait]` and similar
    /// macros make of an `async fn`.
    fn fn_returning_a_future(&self, function: &Function) -> Result<TokenStream> {
        let mut body: Block = syn::parse2(function.body.to_token_stream())?;
        let future = shape::sole_async_block(&mut body).ok_or_else(|| function.not_async())?;
        let mut entry = AfterBindings(Some(self.entry()?));
        if function.is_from_async_trait() {
            entry.visit_block_mut(&mut future.block);
        }
        let (entry, statements) = (entry.0, &future.block.stmts);
        let supervised = self.supervised(&quote!(#entry #(#statements)*));
        future.block = syn::parse_quote!({ #supervised });
        Ok(body.stmts.iter().map(ToTokens::to_token_stream).collect())
    }

    /// The statements that name the keys, and wait until they are held.
    fn entry(&self) -> Result<TokenStream> {
        let Self { options, private, .. } = self;
        let [gate, request, error, marker] = ["gate", "request", "error", "locked"].map(hidden);
        let mut keys = keys::Context { private, request: &request }.expand(options)?;
        if options.blocking.is_some() {
            keys.extend(quote!(#private::set_blocking(&mut #request);));
        }
        let mut setters = TokenStream::new();
        for (name, value) in &options.durations {
            let value = duration::expand(name, value, private)?;
            setters.extend(quote!(.#name(#value)));
        }
        if let Some(variant) = &options.on_lost {
            let krate = &options.krate;
            setters.extend(quote!(.on_lost(#krate::OnLost::#variant)));
        }
        let locker = match &options.locker {
            Some(locker) => {
                let operand = keys::operand(locker);
                let borrowed =
                    quote_spanned!(Span::call_site().located_at(locker.span())=> &#operand);
                quote!(#private::given(#borrowed))
            }
            None => quote!(#private::global()),
        };
        let held = options.held.as_ref().map_or_else(|| quote!(_), ToTokens::to_token_stream);
        // The request is finished in a statement of its own, so nothing that the keys borrowed or
        // made lives across the `.await`.
        Ok(quote! {
            let #request = {
                fn #marker() {}
                let #request = #private::request(#locker, #marker);
                let #request = match #request {
                    #private::Ok(mut #request) => {
                        #keys
                        #private::Ok(#request #setters)
                    }
                    #private::Err(#error) => #private::Err(#error),
                };
                #gate.enter(#request)
            };
            let #held = #request.await;
        })
    }

    fn supervised(&self, statements: &TokenStream) -> TokenStream {
        let Self { options, private, output, argument_checks } = self;
        let [gate, body, handler, value, error] =
            ["gate", "body", "handler", "value", "error"].map(hidden);
        let on_error = match &options.on_error {
            Some(on_error) => quote!(#private::on_error::<#output, _>(#on_error)),
            None => quote!(<#output as #private::FromLockError>::from_lock_error),
        };
        let run = if options.release_in_background {
            quote!(run_releasing_in_background)
        } else {
            quote!(run)
        };
        let pin_body =
            quote!(let #body = #private::pin!(#private::Some(async move { #statements })););
        let (preparation, result) = if options.finishes_on_cancel.is_some() {
            let call =
                quote!(async move { let #gate = &*#gate; #pin_body #gate.#run(#body).await });
            (argument_checks.clone(), quote!(#private::finish_on_cancel(move |#gate| #call).await))
        } else {
            let result = match options.blocking {
                Some(_) => quote!(#private::block_on(#gate.#run(#body))),
                None => quote!(#gate.#run(#body).await),
            };
            (quote!(let #gate = &#private::gate(); #pin_body), result)
        };
        quote! {
            let #handler = #on_error;
            #preparation
            match #result {
                #private::Ok(#value) => #value,
                #private::Err(#error) => #handler(#error),
            }
        }
    }
}

/// A name that the user's code can neither see nor shadow. It begins with `__` because hygiene does
/// not hide it from a constant of the same name.
fn hidden(name: &str) -> Ident {
    Ident::new(&format!("__{name}"), Span::mixed_site())
}
