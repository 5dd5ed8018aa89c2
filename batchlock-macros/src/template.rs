//! Key templates: `format!` syntax, plus field paths, of which one may pass through a list.
//!
//! ```text
//! "t:{self.tenant}:{n:04}"  →  format_args!("t:{__field0}:{n:04}", __field0 = self.tenant)
//! "sku:{lines[..].sku}"     →  format_args!("sku:{__field0}", __field0 = __element.sku)
//! ```

use std::ops::Range;

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::{Error, Expr, Ident, Index, LitStr, Member, Result};

const EACH: &str = "[..]";

pub(crate) struct Template {
    /// The `format_args!` that fills it in.
    pub(crate) text: TokenStream,
    /// The list that it names, if any. The text is then for one [`element`] of that list.
    pub(crate) list: Option<Expr>,
}

/// What one placeholder names.
struct Placeholder {
    root: Ident,
    fields: Vec<Member>,
    /// The fields after `[..]`, if it has that.
    element_fields: Option<Vec<Member>>,
}

impl Template {
    pub(crate) fn parse(template: &LitStr, private: &TokenStream) -> Result<Self> {
        // Every name gets the literal's span, so that it resolves where the literal was written.
        let (mut text, span) = (template.value(), template.span());
        let (mut arguments, mut list) = (Vec::new(), None);
        for range in placeholders(&text).into_iter().rev() {
            let path = text[range.clone()].trim_end();
            let Placeholder { root, fields, element_fields } =
                Placeholder::parse(path, span).ok_or_else(|| not_a_path(path, span))?;
            let mut value = quote_spanned!(span=> #root #(.#fields)*);
            if let Some(element_fields) = element_fields {
                if list.as_ref().is_some_and(|it: &TokenStream| it.to_string() != value.to_string())
                {
                    return Err(two_lists(span));
                }
                let element = element();
                list = Some(value);
                value = quote_spanned!(span=> #element #(.#element_fields)*);
            } else if fields.is_empty() && root != "self" {
                continue;
            }
            let name = format_ident!("__field{}", arguments.len(), span = span);
            text.replace_range(range, &name.to_string());
            arguments.push(quote_spanned!(span=> #name = #value));
        }
        let template =
            if arguments.is_empty() { template.clone() } else { LitStr::new(&text, span) };
        let text = quote!(#private::format_args!(#template #(, #arguments)*));
        Ok(Self { text, list: list.map(syn::parse2).transpose()? })
    }
}

/// The name under which a template's text finds the current element of its list.
pub(crate) fn element() -> Ident {
    Ident::new("__element", Span::mixed_site())
}

/// The first `{name}` in `text` that looks meant to be filled in.
pub(crate) fn first_placeholder(text: &str) -> Option<&str> {
    let mut names = placeholders(text).into_iter().map(|range| &text[range]);
    names.find(|name| Placeholder::parse(name, Span::call_site()).is_some())
}

/// Whether any placeholder in `text` goes through a list.
pub(crate) fn names_a_list(text: &str) -> bool {
    placeholders(text).into_iter().any(|range| text[range].contains(EACH))
}

impl Placeholder {
    fn parse(path: &str, span: Span) -> Option<Self> {
        let (path, rest) =
            path.split_once(EACH).map_or((path, None), |(list, rest)| (list, Some(rest)));
        let (root, fields) = path.split_at(path.find('.').unwrap_or(path.len()));
        let element_fields = match rest {
            Some(rest) => Some(parse_fields(rest, span)?),
            None => None,
        };
        Some(Self {
            root: parse_name(root, span)?,
            fields: parse_fields(fields, span)?,
            element_fields,
        })
    }
}

fn not_a_path(path: &str, span: Span) -> Error {
    if path.matches(EACH).count() > 1 {
        return two_lists(span);
    }
    let message = format!(
        "`{{{path}}}` must name a variable or its fields, as in `{{id}}` or `{{order.id}}`, or each \
         element of a list, as in `{{ids[..]}}`; use `format!` for anything else, and `{{{{` for a \
         literal brace"
    );
    Error::new(span, message)
}

fn two_lists(span: Span) -> Error {
    let message = "a template can go through only one list; give each list a template of its own, \
                   as in `[\"user:{users[..]}\", \"sku:{skus[..]}\"]`, or make the keys with an iterator";
    Error::new(span, message)
}

/// Where each placeholder's name is, without its braces or format.
fn placeholders(text: &str) -> Vec<Range<usize>> {
    let (mut found, mut from) = (Vec::new(), 0);
    while let Some(start) = text[from..].find('{').map(|offset| from + offset + 1) {
        if text[start..].starts_with('{') {
            from = start + 1;
            continue;
        }
        let Some(length) = text[start..].find('}') else { break };
        found.push(start..start + text[start..start + length].find(':').unwrap_or(length));
        from = start + length;
    }
    found
}

/// Reads any number of fields, each with a dot before it.
fn parse_fields(text: &str, span: Span) -> Option<Vec<Member>> {
    let mut parts = text.split('.');
    parts.next().filter(|before_the_first| before_the_first.is_empty())?;
    let field = |part: &str| match part.parse() {
        Ok(index) => Some(Member::Unnamed(Index { index, span })),
        Err(_) => parse_name(part, span).map(Member::Named),
    };
    parts.map(field).collect()
}

fn parse_name(text: &str, span: Span) -> Option<Ident> {
    let bare = text.strip_prefix("r#").unwrap_or(text);
    let is_word = bare.starts_with(|first: char| first.is_alphabetic() || first == '_')
        && bare.chars().all(|character| character.is_alphanumeric() || character == '_');
    match bare {
        "self" => Some(Ident::new(bare, span)),
        "_" | "Self" | "super" | "crate" => None,
        _ if !is_word => None,
        _ if syn::parse_str::<Ident>(bare).is_ok() => Some(Ident::new(bare, span)),
        _ => Some(Ident::new_raw(bare, span)),
    }
}
