//! Parses what is inside `#[locked(...)]`.

use proc_macro2::Span;
use syn::ext::IdentExt;
use syn::parse::{Parse, ParseStream};
use syn::{Error, Expr, Ident, Path, Result, Token};

const NAMES: &str = "keys, shared, permit, limit, weight, per, wait, lease, max_hold, keep, on_lost, \
                     on_cancel, on_error, locker, held, label, release, blocking, crate";

pub(crate) struct Options {
    pub(crate) keys: Option<Expr>,
    pub(crate) shared: Option<Expr>,
    /// `permit` and `limit` are given together or not at all.
    pub(crate) permit: Option<Expr>,
    pub(crate) limit: Option<Expr>,
    pub(crate) weight: Option<Expr>,
    /// The option's name, and the window.
    pub(crate) per: Option<(Ident, Expr)>,
    /// `wait`, `lease`, `max_hold` and `keep`, each under the name of the request's method that
    /// sets it.
    pub(crate) durations: Vec<(Ident, Expr)>,
    /// The variant of `OnLost`.
    pub(crate) on_lost: Option<Ident>,
    /// The option's name, if it is `on_cancel = finish`.
    pub(crate) finishes_on_cancel: Option<Ident>,
    pub(crate) blocking: Option<Ident>,
    pub(crate) release_in_background: bool,
    pub(crate) on_error: Option<Expr>,
    pub(crate) locker: Option<Expr>,
    pub(crate) label: Option<Expr>,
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
            weight: None,
            per: None,
            durations: Vec::new(),
            on_lost: None,
            finishes_on_cancel: None,
            blocking: None,
            release_in_background: false,
            on_error: None,
            locker: None,
            label: None,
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
        if let Some(fail) = options.on_lost.as_ref().filter(|variant| *variant == "Fail")
            && options.release_in_background
        {
            let message = "`on_lost = fail` waits for the release; remove `release = background`";
            return Err(Error::new(fail.span(), message));
        }
        if let Some((option, _)) =
            options.finishes_on_cancel.as_ref().zip(options.blocking.as_ref())
        {
            let message = "a `blocking` function cannot be cancelled, so it always finishes; remove `on_cancel`";
            return Err(Error::new(option.span(), message));
        }
        Ok(options)
    }
}

fn check_what_is_locked(seen: &[Ident]) -> Result<()> {
    let find = |wanted: &str| seen.iter().find(|name| *name == wanted).map(Ident::span);
    let (span, message) = match (find("permit"), find("limit"), find("weight").or(find("per"))) {
        (Some(permit), None, _) => {
            (permit, "`permit` needs to know how many may be held at once: add `limit = 5`")
        }
        (None, Some(limit), _) => {
            (limit, "`limit` counts the permits of a key: add `permit = \"partner:{name}\"`")
        }
        (None, None, Some(option)) => (
            option,
            "`weight` and `per` describe a permit: add `permit = \"partner:{name}\", limit = 5`",
        ),
        (None, None, None) if find("keys").or(find("shared")).is_none() => (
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
            "weight" => self.weight = Some(value()?.parse()?),
            "per" => self.per = Some((name.clone(), value()?.parse()?)),
            "wait" | "lease" | "max_hold" | "keep" => {
                self.durations.push((name.clone(), value()?.parse()?))
            }
            "on_lost" => {
                let variants = [("cancel", "Cancel"), ("finish", "Finish"), ("fail", "Fail")];
                self.on_lost = Some(Ident::new(choice(name, &variants, value()?)?, name.span()));
            }
            "on_cancel" => {
                let finishes = choice(name, &[("cancel", false), ("finish", true)], value()?)?;
                self.finishes_on_cancel = finishes.then(|| name.clone());
            }
            "release" => {
                let ways = [("confirmed", false), ("background", true)];
                self.release_in_background = choice(name, &ways, value()?)?;
            }
            "blocking" if input.peek(Token![=]) => {
                return Err(Error::new(name.span(), "`blocking` takes no value; write it alone"));
            }
            "blocking" => self.blocking = Some(name.clone()),
            "label" => self.label = Some(value()?.parse()?),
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

/// Reads a value that must be one of `words`, and returns what that word stands for.
fn choice<T: Copy>(name: &Ident, words: &[(&str, T)], input: ParseStream) -> Result<T> {
    let forms = Vec::from_iter(words.iter().map(|(word, _)| format!("`{name} = {word}`")));
    let error = input.error(format!("write {}", forms.join(" or ")));
    let given = input.parse::<Ident>().ok();
    let found = given.and_then(|given| words.iter().find(|(word, _)| given == word));
    found.map(|(_, meaning)| *meaning).ok_or(error)
}
