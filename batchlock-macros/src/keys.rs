//! Turns `keys`, `shared`, `permit` and `label` into statements that add each to a request. Syntax
//! alone decides what is one key and what is a list.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::punctuated::Punctuated;
use syn::spanned::Spanned;
use syn::visit::{self, Visit};
use syn::{
    Error, Expr, ExprLit, ExprRange, Ident, Lit, LitStr, Macro, RangeLimits, Result, Token, UnOp,
};

use crate::options::Options;
use crate::permit;
use crate::template::{self, Template};

pub(crate) struct Context<'a> {
    pub(crate) private: &'a TokenStream,
    pub(crate) request: &'a Ident,
}

impl Context<'_> {
    pub(crate) fn expand(&self, options: &Options) -> Result<TokenStream> {
        let (Self { private, request }, mut statements) = (self, TokenStream::new());
        if let Some(keys) = &options.keys {
            statements.extend(self.batch("keys", keys)?);
        }
        if let Some(keys) = &options.shared {
            statements.extend(quote!(#private::turn_to_shared(&mut #request);));
            statements.extend(self.batch("shared", keys)?);
        }
        if let Some((key, limit)) = options.permit.as_ref().zip(options.limit.as_ref()) {
            if elements(key).is_some()
                || matches!(peel(key), Expr::Range(_))
                || is_list_template(key)
            {
                let message = "a permit is for one key, not a list: write \
                    `permit = \"partner:{name}\"`, or call `Request::permit` for each";
                return Err(Error::new_spanned(key, message));
            }
            let permit = permit::expand(&self.one_key(key)?, limit, options, private)?;
            statements.extend(quote!(#private::add_permit(&mut #request, #permit);));
        }
        if let Some(label) = &options.label {
            if is_list_template(label) {
                let message = "a label is one text, not one for each element; to show the whole \
                    list, write `{name:?}`";
                return Err(Error::new_spanned(label, message));
            }
            let label = self.text(label)?;
            statements.extend(quote!(#private::set_label(&mut #request, #label);));
        }
        Ok(statements)
    }

    fn batch(&self, option: &str, keys: &Expr) -> Result<TokenStream> {
        match (peel(keys), elements(keys)) {
            (_, Some(elements)) if elements.is_empty() => Err(Error::new_spanned(
                keys,
                "an empty list locks nothing; name a key, or remove `#[locked]`",
            )),
            (_, Some(elements)) => elements.iter().map(|element| self.element(element)).collect(),
            _ if as_template(keys).is_some() => self.key(keys),
            (Expr::Macro(call), _) if is_named(&call.mac, "format") => self.key(keys),
            (Expr::Range(ExprRange { start: None, .. }), _) => Err(Error::new_spanned(
                keys,
                format!("`..` spreads inside a list: write `{option} = [..names]`"),
            )),
            _ => self.list(keys, false),
        }
    }

    fn element(&self, element: &Expr) -> Result<TokenStream> {
        let Expr::Range(ExprRange {
            start: None,
            limits: RangeLimits::HalfOpen(_),
            end: Some(list),
            ..
        }) = peel(element)
        else {
            return self.key(element);
        };
        if is_list_template(list) { self.key(list) } else { self.list(list, true) }
    }

    /// Adds one key, or one for each element if `key` is a template over a list.
    fn key(&self, key: &Expr) -> Result<TokenStream> {
        let Self { private, request } = self;
        let template = as_template(key).map(|it| Template::parse(it, private)).transpose()?;
        if let Some(Template { text, list: Some(list) }) = template {
            let (element, formatter) =
                (template::element(), Ident::new("__formatter", Span::mixed_site()));
            let write = quote!(|#element, #formatter| #formatter.write_fmt(#text));
            return Ok(self.iterating(
                &list,
                true,
                |list| quote!(#private::add_each(&mut #request, #list, #write)),
            ));
        }
        let key = self.one_key(key)?;
        Ok(quote!(#private::add_key(&mut #request, #key);))
    }

    fn one_key(&self, key: &Expr) -> Result<TokenStream> {
        if as_template(key).is_none() {
            refuse_dead_templates(key)?;
        }
        self.text(key)
    }

    /// A reference to a value, or to a template filled in.
    fn text(&self, text: &Expr) -> Result<TokenStream> {
        let value = match as_template(text) {
            Some(template) => Template::parse(template, self.private)?.text,
            None => operand(text),
        };
        Ok(quote_spanned!(text.span()=> &#value))
    }

    fn list(&self, list: &Expr, is_spread: bool) -> Result<TokenStream> {
        refuse_dead_templates(list)?;
        let (request, span) = (self.request, list.span());
        Ok(self.iterating(
            list,
            is_spread,
            |keys| quote_spanned!(span=> __add_keys(&mut #request, #keys)),
        ))
    }

    /// A block that iterates `list`, and passes the iterator to the call that `add` writes. Only a
    /// list that `is_spread` may be an `Option`.
    fn iterating(
        &self,
        list: &Expr,
        is_spread: bool,
        add: impl FnOnce(TokenStream) -> TokenStream,
    ) -> TokenStream {
        let private = self.private;
        // Everything gets the list's span, so that errors about its type point at it.
        let (span, value) = (list.span(), operand(list));
        let value = if is_place(list) {
            quote_spanned!(span=> (&&&&&__Named(&#value)).list())
        } else {
            value
        };
        let not_an_option = (!is_spread).then(|| quote_spanned!(span=> .not_an_option()));
        let add = add(quote_spanned!(span=> __iterate(#value).not_a_result() #not_an_option));
        quote! {{
            #[allow(unused_imports)]
            use #private::{Allowed as _, Borrowing as _};
            #[allow(unused_imports)]
            use #private::{Named as __Named, add_keys as __add_keys, iterate as __iterate};
            #[allow(unused_parens, clippy::borrow_deref_ref, clippy::needless_borrow)]
            #[allow(clippy::used_underscore_items)]
            #add;
        }}
    }
}

/// Looks through parentheses, and the invisible ones around a `macro_rules!` fragment.
pub(crate) fn peel(expr: &Expr) -> &Expr {
    match expr {
        Expr::Group(group) => peel(&group.expr),
        Expr::Paren(paren) => peel(&paren.expr),
        _ => expr,
    }
}

/// Puts `expr` in parentheses if a `&` before it would otherwise apply to only a part of it.
pub(crate) fn operand(expr: &Expr) -> TokenStream {
    match expr {
        Expr::Binary(_) | Expr::Cast(_) | Expr::Range(_) => quote!((#expr)),
        _ => expr.to_token_stream(),
    }
}

fn as_template(expr: &Expr) -> Option<&LitStr> {
    if let Expr::Lit(ExprLit { lit: Lit::Str(text), .. }) = peel(expr) { Some(text) } else { None }
}

fn is_list_template(expr: &Expr) -> bool {
    as_template(expr).is_some_and(|text| template::names_a_list(&text.value()))
}

/// The elements of `[...]`, `&[...]` or `vec![...]`.
fn elements(expr: &Expr) -> Option<Punctuated<Expr, Token![,]>> {
    match peel(expr) {
        Expr::Array(array) => Some(array.elems.clone()),
        Expr::Reference(reference) => elements(&reference.expr),
        Expr::Macro(call) if is_named(&call.mac, "vec") => {
            call.mac.parse_body_with(Punctuated::parse_terminated).ok()
        }
        _ => None,
    }
}

fn is_named(call: &Macro, name: &str) -> bool {
    call.path.segments.last().is_some_and(|segment| segment.ident == name)
}

/// Whether `expr` names a value that lives on, and so must not be moved.
fn is_place(expr: &Expr) -> bool {
    match peel(expr) {
        Expr::Unary(unary) => matches!(unary.op, UnOp::Deref(_)),
        expr => matches!(expr, Expr::Path(_) | Expr::Field(_) | Expr::Index(_)),
    }
}

/// Refuses a `"sku:{id}"` that nothing will fill in, since every call would lock that same text.
fn refuse_dead_templates(expr: &Expr) -> Result<()> {
    struct Search(Result<()>);

    impl Visit<'_> for Search {
        fn visit_lit_str(&mut self, literal: &LitStr) {
            if let Some(name) = template::first_placeholder(&literal.value()) {
                let literal_text = literal.token();
                let fix = match template::names_a_list(&literal.value()) {
                    true => format!("write `keys = {literal_text}`"),
                    false => format!(
                        "write `format!({literal_text})`, doubling any brace that is meant literally"
                    ),
                };
                let message = format!(
                    "nothing fills in `{{{name}}}` here, so this exact text would be locked; {fix}"
                );
                self.0 = Err(Error::new(literal.span(), message));
            }
        }

        fn visit_macro(&mut self, call: &Macro) {
            // Any other macro may well be one that formats.
            if is_named(call, "vec") || is_named(call, "concat") {
                let tokens = &call.tokens;
                if let Ok(array) = syn::parse2(quote!([#tokens])) {
                    visit::visit_expr(self, &array);
                }
            }
        }
    }

    let mut search = Search(Ok(()));
    search.visit_expr(expr);
    search.0
}
