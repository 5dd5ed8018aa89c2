//! Parses what is inside `#[locked(...)]`.

use proc_macro2::Span;
use syn::ext::IdentExt;
use syn::parse::{Parse, ParseStream};
use syn::{Error, Expr, Ident, Path, Result, Token};

const NAMES: &str = "keys, shared, permit, limit, wait, lease, max_hold, keep, on_lost, \
                     on_error, locker, held, release, crate";

pub(crate) struct Options {
    pub(crate) keys: Option<Expr>,
    pub(crate) shared: Option<Expr>,
    /// Both of these, or neither.
    pub(crate) permit: Option<Expr>,
    pub(crate) limit: Option<Expr>,
    /// `wait`, `lease`, `max_hold` and `keep`, each named as the request's method is.
    pub(crate) durations: Vec<(Ident, Expr)>,
    pub(crate) finish_when_lost: bool,
    pub(crate) release_in_background: bool,
    pub(crate) on_error: Option<Expr>,
    pub(crate) locker: Option<Expr>,
    pub(crate) held: Option<Ident>,
    pub(crate) krate: Path,
}

impl Parse for Options {
    fn parse(input: ParseStream) -> Result<Self> {
        let mut options = Self {
            keys: None,
            shared: None,
            permit: None,
            limit: None,
            durations: Vec::new(),
            finish_when_lost: false,
            release_in_background: false,
            on_error: None,
            locker: None,
            held: None,
            krate: syn::parse_quote!(::batchlock),
        };
        let mut seen = Vec::new();
        while !input.is_empty() {
            let name = input.call(Ident::parse_any).map_err(|error| {
                Error::new(error.span(), "expected an option, as in `keys = \"user:{id}\"`")
            })?;
            if seen.contains(&name) {
                return Err(Error::new(name.span(), format!("`{name}` is given twice; keep one")));
            }
            options.parse_value(&name, input)?;
            seen.push(name);
            if !input.is_empty() {
                input.parse::<Token![,]>()?;
            }
        }
        check_what_is_locked(&seen)?;
        Ok(options)
    }
}

fn check_what_is_locked(seen: &[Ident]) -> Result<()> {
    let find = |wanted: &str| seen.iter().find(|name| *name == wanted).map(Ident::span);
    let (span, message) = match (find("permit"), find("limit")) {
        (Some(permit), None) => {
            (permit, "`permit` needs to know how many may be held at once: add `limit = 5`")
        }
        (None, Some(limit)) => {
            (limit, "`limit` counts the permits of a key: add `permit = \"partner:{name}\"`")
        }
        (None, None) if find("keys").or(find("shared")).is_none() => (
            Span::call_site(),
            "say what to lock with `keys`, `shared` or `permit`, as in \
             `#[locked(keys = \"user:{id}\")]`",
        ),
        _ => return Ok(()),
    };
    Err(Error::new(span, message))
}

impl Options {
    fn parse_value(&mut self, name: &Ident, input: ParseStream) -> Result<()> {
        let value = || {
            let missing = format!("`{name}` needs a value: `{name} = ...`");
            input.parse::<Token![=]>().map(|_| input).map_err(|_| Error::new(name.span(), missing))
        };
        match name.to_string().as_str() {
            "keys" => self.keys = Some(value()?.parse()?),
            "shared" => self.shared = Some(value()?.parse()?),
            "permit" => self.permit = Some(value()?.parse()?),
            "limit" => self.limit = Some(value()?.parse()?),
            "wait" | "lease" | "max_hold" | "keep" => {
                self.durations.push((name.clone(), value()?.parse()?))
            }
            "on_lost" => self.finish_when_lost = choice(name, ["cancel", "finish"], value()?)?,
            "release" => {
                self.release_in_background = choice(name, ["confirmed", "background"], value()?)?
            }
            "on_error" => self.on_error = Some(value()?.parse()?),
            "locker" => self.locker = Some(value()?.parse()?),
            "held" => self.held = Some(value()?.parse()?),
            "crate" => self.krate = value()?.call(Path::parse_mod_style)?,
            _ => {
                let message = format!("unknown option `{name}`; the options are {NAMES}");
                return Err(Error::new(name.span(), message));
            }
        }
        Ok(())
    }
}

/// Whether the value is the second of two words.
fn choice(name: &Ident, [first, second]: [&str; 2], input: ParseStream) -> Result<bool> {
    let message = format!("write `{name} = {first}` or `{name} = {second}`");
    let error = input.error(message);
    let word = input.parse::<Ident>().ok().filter(|word| word == first || word == second);
    word.map(|word| word == second).ok_or(error)
}
