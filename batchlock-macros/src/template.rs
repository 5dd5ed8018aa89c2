//! Key templates: `format!` syntax, plus field paths.
//!
//! ```text
//! "t:{self.tenant}:{n:04}"  →  format_args!("t:{__field0}:{n:04}", __field0 = self.tenant)
//! ```

use std::ops::Range;

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::{Error, Ident, Index, LitStr, Member, Result};

pub(crate) fn expand(template: &LitStr, private: &TokenStream) -> Result<TokenStream> {
    // Every name gets the literal's span, so that it resolves where the literal was written.
    let (mut text, span) = (template.value(), template.span());
    let mut arguments = Vec::new();
    for range in placeholders(&text).into_iter().rev() {
        let path = text[range.clone()].trim_end();
        let Some((root, fields)) = parse_path(path, span) else {
            let message = format!(
                "`{{{path}}}` must name a variable or its fields, as in `{{id}}` or `{{order.id}}`; \
                 use `format!` for anything else, and `{{{{` for a literal brace"
            );
            return Err(Error::new(span, message));
        };
        if !fields.is_empty() || root == "self" {
            let name = format_ident!("__field{}", arguments.len(), span = span);
            text.replace_range(range, &name.to_string());
            arguments.push(quote_spanned!(span=> #name = #root #(.#fields)*));
        }
    }
    let template = if arguments.is_empty() { template.clone() } else { LitStr::new(&text, span) };
    Ok(quote!(#private::format_args!(#template #(, #arguments)*)))
}

/// The first `{name}` in `text` that looks meant to be filled in.
pub(crate) fn first_placeholder(text: &str) -> Option<&str> {
    let mut names = placeholders(text).into_iter().map(|range| &text[range]);
    names.find(|name| parse_path(name, Span::call_site()).is_some())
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

fn parse_path(path: &str, span: Span) -> Option<(Ident, Vec<Member>)> {
    let mut parts = path.split('.');
    let root = parse_name(parts.next()?, span)?;
    let field = |part: &str| match part.parse() {
        Ok(index) => Some(Member::Unnamed(Index { index, span })),
        Err(_) => parse_name(part, span).map(Member::Named),
    };
    Some((root, parts.map(field).collect::<Option<_>>()?))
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
