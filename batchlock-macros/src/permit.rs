//! Writes a permit's limit, weight and window, and refuses literals that could never be granted.

use proc_macro2::TokenStream;
use quote::quote;
use syn::{Error, Expr, ExprLit, ExprUnary, Lit, Result, UnOp};

use crate::duration;
use crate::keys::peel;
use crate::options::Options;

/// The expression for a permit of `key`, which has this `limit`.
pub(crate) fn expand(
    key: &TokenStream,
    limit: &Expr,
    options: &Options,
    private: &TokenStream,
) -> Result<TokenStream> {
    let mut permit = quote!(#private::permit(#key, #limit));
    let most = literal(limit, "limit", 1)?;
    if let Some(weight) = &options.weight {
        if literal(weight, "weight", 0)?.zip(most).is_some_and(|(weight, most)| weight > most) {
            let message = "this weight is over the limit, so it could never be granted; lower it, or raise `limit`";
            return Err(Error::new_spanned(weight, message));
        }
        permit.extend(quote!(.weight(#weight)));
    }
    if let Some((name, window)) = &options.per {
        let window = duration::expand(name, window, private)?;
        permit.extend(quote!(.per(#window)));
    }
    Ok(permit)
}

/// The option's value if it is a literal, which must then be a `u32` of at least `least`.
fn literal(value: &Expr, option: &str, least: u32) -> Result<Option<u32>> {
    let number = match peel(value) {
        Expr::Lit(ExprLit { lit: Lit::Int(number), .. }) => number.base10_parse().ok(),
        Expr::Lit(_) => None,
        Expr::Unary(ExprUnary { op: UnOp::Neg(_), expr, .. }) if matches!(**expr, Expr::Lit(_)) => {
            None
        }
        _ => return Ok(None),
    };
    let message =
        format!("`{option}` must be a whole number from {least} to {}, with no quotes", u32::MAX);
    number
        .filter(|number| least <= *number)
        .map(Some)
        .ok_or_else(|| Error::new_spanned(value, message))
}
