//! Moves a function's arguments into its body, so that they drop there in their usual order.
//!
//! ```text
//! async fn f(mut a: A, (b, _): B)  →  async fn f(a: A, __arg1: B)
//!                                     let mut a = a; let __arg1 = __arg1; let (b, _) = __arg1;
//! ```

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote};
use syn::visit_mut::{self, VisitMut};
use syn::{Attribute, FnArg, Pat, PatIdent, PatType, Signature};

/// `are_shared` is true if another attribute, which has yet to be expanded, may use the arguments
/// by name.
pub(crate) fn rebind(signature: &mut Signature, are_shared: bool) -> TokenStream {
    let mut statements = TokenStream::new();
    for (position, input) in signature.inputs.iter_mut().enumerate() {
        statements.extend(match input {
            // `self` cannot be rebound. The body captures it, so it drops last, as a first argument
            // does.
            FnArg::Receiver(receiver) => {
                let this = receiver.self_token;
                quote!(let _ = &#this;)
            }
            FnArg::Typed(argument) => rebind_one(argument, position, are_shared),
        });
    }
    statements
}

fn rebind_one(
    PatType { attrs, pat, .. }: &mut PatType,
    position: usize,
    are_shared: bool,
) -> TokenStream {
    let mut attributes = attributes(attrs);
    attributes.extend(are_shared.then(|| quote!(#[allow(unused_variables)])));
    let (mut found, mut plain) = (Bindings::default(), pat.clone());
    found.visit_pat_mut(&mut plain);
    if found.leaves_a_remainder && !are_shared {
        let name = format_ident!("__arg{position}", span = Span::mixed_site());
        let pattern = std::mem::replace(&mut **pat, syn::parse_quote!(#name));
        return quote! {
            #attributes #[allow(unused_mut)] let mut #name = #name;
            #attributes let #pattern = #name;
        };
    }
    *pat = plain;
    let rebind = |PatIdent { mutability, ident, .. }: &PatIdent| {
        // The name keeps the user's span, so an unused argument is still reported.
        quote!(#attributes let #mutability #ident = #ident;)
    };
    found.names.iter().map(rebind).collect()
}

/// The argument's `cfg` and lint attributes, and an `allow` for the lints that rebinding would
/// trigger.
fn attributes(attributes: &mut Vec<Attribute>) -> TokenStream {
    let is = |attribute: &Attribute, name: &str| attribute.path().is_ident(name);
    let copied = attributes
        .iter()
        .filter(|attribute| ["cfg", "allow", "expect"].iter().any(|name| is(attribute, name)));
    let tokens = quote! {
        #(#copied)*
        #[allow(clippy::used_underscore_binding, clippy::no_effect_underscore_binding)]
        #[allow(clippy::redundant_locals, clippy::shadow_same)]
    };
    // An `#[expect]` can be met in only one place, which is now the body.
    attributes.retain(|attribute| !is(attribute, "expect"));
    tokens
}

/// Collects a pattern's bindings, and takes `mut` off them.
#[derive(Default)]
struct Bindings {
    names: Vec<PatIdent>,
    /// Part of the argument belongs to no binding.
    leaves_a_remainder: bool,
}

impl VisitMut for Bindings {
    fn visit_pat_mut(&mut self, pattern: &mut Pat) {
        match pattern {
            Pat::Ident(binding) if binding.by_ref.is_some() => {
                self.leaves_a_remainder = true;
                self.names.push(PatIdent { mutability: None, ..binding.clone() });
            }
            Pat::Ident(binding) => {
                self.names.push(binding.clone());
                binding.mutability = None;
            }
            Pat::Struct(fields) => self.leaves_a_remainder |= fields.rest.is_some(),
            Pat::Tuple(_)
            | Pat::TupleStruct(_)
            | Pat::Slice(_)
            | Pat::Paren(_)
            | Pat::Reference(_) => {}
            _ => self.leaves_a_remainder = true,
        }
        visit_mut::visit_pat_mut(self, pattern);
    }
}
