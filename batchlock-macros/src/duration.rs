//! Turns `"1m 30s"` into a `Duration` at compile time.

use std::time::Duration;

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::{Error, Expr, ExprLit, Ident, Lit, Result};

use crate::keys::peel;

const LONGEST_WINDOW: Duration = Duration::from_secs(10 * 365 * 24 * 60 * 60);
const WINDOWS: &str = "a rate's window is at least 1 ms and at most 10 years";

pub(crate) fn expand(option: &Ident, value: &Expr, private: &TokenStream) -> Result<TokenStream> {
    let Expr::Lit(ExprLit { lit, .. }) = peel(value) else { return Ok(value.to_token_stream()) };
    let error = |problem: &str| {
        let fix = "write it as in \"250ms\", \"2s\" or \"1m 30s\", or give a `Duration`";
        Error::new(lit.span(), format!("{problem}; {fix}"))
    };
    let Lit::Str(text) = lit else { return Err(error("a duration needs quotes and a unit")) };
    match text.value().as_str() {
        "forever" if option == "lease" => {
            Err(error("a lease must end, or a crash would lock the keys for good"))
        }
        "forever" if option == "keep" => Err(error("a keep is at most a third of the lease")),
        "forever" if option == "per" => Err(error(WINDOWS)),
        "forever" => Ok(quote!(#private::Duration::MAX)),
        text => {
            let duration =
                humantime::parse_duration(text).map_err(|_| error("this is not a duration"))?;
            if option == "per" && !(Duration::from_millis(1)..=LONGEST_WINDOW).contains(&duration) {
                return Err(error(WINDOWS));
            }
            let (seconds, nanos) = (duration.as_secs(), duration.subsec_nanos());
            Ok(quote!(#private::Duration::new(#seconds, #nanos)))
        }
    }
}
