//! Finds the async body in a function: its own, or the one that another macro has wrapped.

use proc_macro2::{Delimiter, Group, TokenStream, TokenTree};
use quote::quote;
use syn::parse::{Parse, ParseStream, Parser};
use syn::visit::{self, Visit};
use syn::visit_mut::{self, VisitMut};
use syn::{
    AssocType, Attribute, Block, Error, Expr, ExprAsync, Ident, Pat, Result, ReturnType, Signature,
    Stmt, Token, Type, Visibility,
};

/// A function whose body is left as tokens, so that a half-typed one still expands.
pub(crate) struct Function {
    pub(crate) attributes: Vec<Attribute>,
    pub(crate) visibility: Visibility,
    pub(crate) signature: Signature,
    pub(crate) body: Group,
}

impl Parse for Function {
    fn parse(input: ParseStream) -> Result<Self> {
        let (mut attributes, visibility) = (input.call(Attribute::parse_outer)?, input.parse()?);
        let start = input.span();
        let signature: Signature =
            input.parse().map_err(|_| Error::new(start, "`#[locked]` goes on a function"))?;
        if input.peek(Token![;]) {
            let message = "there is no body here to lock; put `#[locked]` on each implementation";
            return Err(Error::new_spanned(&signature.ident, message));
        }
        let block = braced_group(input)?;
        let split = |input: ParseStream| Ok((input.call(Attribute::parse_inner)?, input.parse()?));
        let (inner, statements) = split.parse2(block.stream())?;
        attributes.extend(
            inner.into_iter().map(|inner| Attribute { style: syn::AttrStyle::Outer, ..inner }),
        );
        let mut body = Group::new(block.delimiter(), statements);
        body.set_span(block.span());
        Ok(Self { attributes, visibility, signature, body })
    }
}

/// A `$body:block` fragment arrives inside an invisible group.
fn braced_group(input: ParseStream) -> Result<Group> {
    match input.parse()? {
        TokenTree::Group(group) if group.delimiter() == Delimiter::None => {
            braced_group.parse2(group.stream())
        }
        TokenTree::Group(group) => Ok(group),
        other => Err(Error::new(other.span(), "expected the function's body")),
    }
}

impl Function {
    /// The type that the async body returns, with `_` for what a `let` cannot spell.
    pub(crate) fn output(&self) -> Type {
        let mut output = match &self.signature.output {
            ReturnType::Default => syn::parse_quote_spanned!(self.signature.ident.span()=> ()),
            ReturnType::Type(_, output) if self.signature.asyncness.is_some() => (**output).clone(),
            ReturnType::Type(_, future) => {
                let mut search = FutureOutput(None);
                search.visit_type(future);
                search.0.unwrap_or_else(|| syn::parse_quote!(_))
            }
        };
        Erase.visit_type_mut(&mut output);
        output
    }

    pub(crate) fn is_from_async_trait(&self) -> bool {
        self.signature
            .generics
            .lifetimes()
            .any(|parameter| parameter.lifetime.ident == "async_trait")
    }

    pub(crate) fn not_async(&self) -> Error {
        Error::new_spanned(
            self.signature.fn_token,
            "`#[locked]` needs an `async fn`, since it waits for Redis; add `async`, or add the \
             option `blocking` to wait on this thread",
        )
    }

    /// Reports the mistakes that the compiler would miss once the body is inside an async block.
    pub(crate) fn check_blocking(&self, option: &Ident) -> Result<()> {
        let mut future = FutureOutput(None);
        future.visit_return_type(&self.signature.output);
        let body = || self.body.stream();
        if self.signature.asyncness.is_some() || future.0.is_some() && has_word(body(), "async") {
            let message = "`blocking` is for a plain `fn`, not one that makes a future; remove it";
            return Err(Error::new(option.span(), message));
        }
        if has_word(body(), "await") && !has_word(body(), "async") {
            let message = "a `blocking` function cannot `.await`; remove this, and add `async`";
            return Err(Error::new(option.span(), message));
        }
        Ok(())
    }
}

fn has_word(tokens: TokenStream, word: &str) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Ident(name) => name == word,
        TokenTree::Group(group) => has_word(group.stream(), word),
        _ => false,
    })
}

/// The block of a body that is nothing but `async move { ... }` or `Box::pin(async move { ... })`.
/// Any other statement would run unlocked.
pub(crate) fn sole_async_block(body: &mut Block) -> Option<&mut ExprAsync> {
    let [Stmt::Expr(expr, None)] = &mut body.stmts[..] else { return None };
    async_block(expr).filter(|block| block.capture.is_some())
}

fn async_block(expr: &mut Expr) -> Option<&mut ExprAsync> {
    match expr {
        Expr::Async(block) => Some(block),
        Expr::Call(call) if is_box_pin(&call.func) => async_block(call.args.first_mut()?),
        _ => None,
    }
}

fn is_box_pin(function: &Expr) -> bool {
    let Expr::Path(function) = function else { return false };
    let names = function.path.segments.iter().rev().take(2).map(|segment| &segment.ident);
    names.eq(["pin", "Box"])
}

/// Puts `entry` after the statements in which `#[async_trait]` binds the arguments.
///
/// ```text
/// let __self = self; let id = id; /* entry */ let __ret: T = { body }; __ret
/// ```
pub(crate) struct AfterBindings(pub(crate) Option<TokenStream>);

impl VisitMut for AfterBindings {
    fn visit_block_mut(&mut self, block: &mut Block) {
        let Some(position) = block.stmts.iter().position(binds_the_body) else {
            return visit_mut::visit_block_mut(self, block);
        };
        let Some(mut entry) = self.0.take() else { return };
        if let Some(this) = block.stmts[..position].iter().find_map(renamed_self) {
            entry = replace_self(entry, this);
        }
        block.stmts.insert(position, Stmt::Expr(Expr::Verbatim(quote!(#entry)), None));
    }
}

fn binds_the_body(statement: &Stmt) -> bool {
    let Stmt::Local(local) = statement else { return false };
    let Pat::Type(typed) = &local.pat else { return false };
    match &*typed.pat {
        Pat::Ident(binding) => binding.ident == "__ret",
        pattern => {
            matches!((pattern, &*typed.ty), (Pat::Wild(_), Type::Tuple(unit)) if unit.elems.is_empty())
        }
    }
}

fn renamed_self(statement: &Stmt) -> Option<&Ident> {
    let Stmt::Local(syn::Local { pat: Pat::Ident(binding), .. }) = statement else { return None };
    Some(&binding.ident).filter(|name| *name == "__self")
}

fn replace_self(tokens: TokenStream, this: &Ident) -> TokenStream {
    let (mut tokens, mut replaced) = (tokens.into_iter().peekable(), TokenStream::new());
    while let Some(token) = tokens.next() {
        let starts_a_path =
            matches!(tokens.peek(), Some(TokenTree::Punct(next)) if next.as_char() == ':');
        replaced.extend([match token {
            TokenTree::Ident(name) if name == "self" && !starts_a_path => {
                Ident::new("__self", this.span().located_at(name.span())).into()
            }
            TokenTree::Group(group) => {
                let mut inner = Group::new(group.delimiter(), replace_self(group.stream(), this));
                inner.set_span(group.span());
                inner.into()
            }
            token => token,
        }]);
    }
    replaced
}

/// Finds `T` in the outermost `Future<Output = T>`.
struct FutureOutput(Option<Type>);

impl Visit<'_> for FutureOutput {
    fn visit_assoc_type(&mut self, binding: &AssocType) {
        if binding.ident == "Output" {
            self.0.get_or_insert_with(|| binding.ty.clone());
        } else {
            visit::visit_assoc_type(self, binding);
        }
    }
}

struct Erase;

impl VisitMut for Erase {
    fn visit_type_mut(&mut self, ty: &mut Type) {
        match ty {
            Type::ImplTrait(_) | Type::Never(_) => *ty = syn::parse_quote!(_),
            // A function pointer is left as it is, because it may return `!` and cannot contain an
            // `impl Trait`.
            Type::FnPtr(_) => {}
            _ => visit_mut::visit_type_mut(self, ty),
        }
    }
}
