//! Reads the crate's own source, and holds it to its layers.
//!
//! A file *imports* the files that define the names in its `use` declarations and in its paths that
//! begin with `crate`, `super` or `self`. Re-exports are followed to the definition. Tests are
//! exempt.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use proc_macro2::{TokenStream, TokenTree};
use quote::ToTokens;
use syn::visit::{self, Visit};
use syn::{Attribute, Item, UseTree};

/// From the top. A layer may import only itself and the layers after it.
const LAYERS: [&str; 10] = [
    "private",
    "api",
    "driver",
    "engine",
    "manager",
    "replication",
    "transport",
    "stores",
    "support",
    "protocol",
];

/// The names of a module and of the modules around it, outermost first.
type ModulePath = Vec<String>;

#[derive(Default)]
struct Module {
    /// The types and traits that it defines.
    types: BTreeSet<String>,
    /// The path that each of its `use` declarations binds to a name.
    bindings: BTreeMap<String, Vec<String>>,
    /// The paths that it depends on. A re-export is not one.
    paths: Vec<Vec<String>>,
    identifiers: BTreeSet<String>,
}

struct Crate(BTreeMap<ModulePath, Module>);

impl Crate {
    fn read() -> Self {
        let (mut all, source) =
            (Self(BTreeMap::new()), Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
        all.add(Vec::new(), &fs::read_to_string(source.join("lib.rs")).unwrap(), &source);
        all
    }

    /// Adds a module, and the modules that it declares, which are in `folder`.
    fn add(&mut self, path: ModulePath, source: &str, folder: &Path) {
        let mut module = Module::default();
        for item in syn::parse_file(source).unwrap().items {
            let tokens = item.to_token_stream();
            if is_for_tests(&tokens) {
                continue;
            }
            if let Item::Mod(child) = &item {
                let name = child.ident.to_string().replace("__", "");
                let file = [folder.join(format!("{name}.rs")), folder.join(&name).join("mod.rs")];
                let source = file.iter().find_map(|file| fs::read_to_string(file).ok()).unwrap();
                self.add(
                    [&path[..], std::slice::from_ref(&name)].concat(),
                    &source,
                    &folder.join(name),
                );
            }
            module.visit_item(&item);
            module.note_identifiers(tokens);
        }
        self.0.insert(path, module);
    }

    /// The module that defines what `path` names in `from`, or `None` if that is in another crate.
    fn resolve(&self, from: &[String], path: &[String]) -> Option<ModulePath> {
        let mut at = from.to_vec();
        for (position, name) in path.iter().enumerate() {
            let child = [&at[..], std::slice::from_ref(name)].concat();
            match &**name {
                "crate" => at.clear(),
                "super" => _ = at.pop(),
                "self" => {}
                _ if self.0.contains_key(&child) => at = child,
                _ if position == 0 => return None,
                _ => match self.0[&at].bindings.get(name) {
                    Some(target) => return self.resolve(&at, target),
                    None => break,
                },
            }
        }
        Some(at)
    }

    fn imports(&self, path: &ModulePath) -> BTreeSet<ModulePath> {
        let targets = self.0[path].paths.iter().filter_map(|target| self.resolve(path, target));
        targets.filter(|target| target != path).collect()
    }

    fn upward_imports(&self) -> Vec<(ModulePath, ModulePath)> {
        let depth = |path: &ModulePath| {
            path.first().map(|name| LAYERS.iter().position(|layer| layer == name).unwrap())
        };
        let imports = self
            .0
            .keys()
            .flat_map(|from| self.imports(from).into_iter().map(move |to| (from.clone(), to)));
        imports.filter(|(from, to)| depth(to) < depth(from)).collect()
    }

    /// The modules that are in a circle of imports, or that one imports.
    fn circles(&self) -> BTreeSet<ModulePath> {
        let mut left =
            BTreeMap::from_iter(self.0.keys().map(|path| (path.clone(), self.imports(path))));
        loop {
            let (imported, count) =
                (BTreeSet::from_iter(left.values().flatten().cloned()), left.len());
            left.retain(|path, _| imported.contains(path));
            if left.len() == count {
                return left.into_keys().collect();
            }
        }
    }

    /// The identifiers in these layers that have one of `words` in them.
    fn mentions(&self, layers: &[&str], words: &[&str]) -> Vec<(&ModulePath, &String)> {
        let modules = self
            .0
            .iter()
            .filter(|(path, _)| path.first().is_some_and(|it| layers.contains(&&**it)));
        let names = modules
            .flat_map(|(path, module)| module.identifiers.iter().map(move |name| (path, name)));
        names
            .filter(|(_, name)| words.iter().any(|word| name.to_lowercase().contains(word)))
            .collect()
    }

    /// Where the lock manager names a server, a slot, or anything that goes to or comes from Redis.
    fn leaks_into_the_manager(&self) -> Vec<String> {
        let words = [
            "server",
            "slot",
            "redis",
            "cluster",
            "quorum",
            "member",
            "storeid",
            "incarnation",
            "signal",
        ];
        let mut leaks =
            Vec::from_iter(self.mentions(&["manager"], &words).iter().map(|it| format!("{it:?}")));
        let is_below_it = |path: &ModulePath| {
            path[0] == "stores"
                || ["protocol/call", "transport/fragment"].contains(&&*path.join("/"))
        };
        for path in
            self.0.keys().filter(|path| path.first().is_some_and(|layer| layer == "manager"))
        {
            leaks.extend(
                self.imports(path)
                    .into_iter()
                    .filter(is_below_it)
                    .map(|to| format!("{path:?} imports {to:?}")),
            );
        }
        leaks
    }
}

impl Module {
    fn note_use(&mut self, tree: &UseTree, mut path: Vec<String>, is_export: bool) {
        let (last, name) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.note_use(&step.tree, path, is_export);
            }
            UseTree::Group(group) => {
                return group
                    .items
                    .iter()
                    .for_each(|it| self.note_use(it, path.clone(), is_export));
            }
            UseTree::Name(it) => (it.ident.to_string(), it.ident.to_string()),
            UseTree::Rename(it) => (it.ident.to_string(), it.rename.to_string()),
            UseTree::Glob(_) => ("self".to_owned(), "*".to_owned()),
        };
        path.push(last);
        self.paths.extend((!is_export).then(|| path.clone()));
        self.bindings.insert(name, path);
    }

    fn note_identifiers(&mut self, tokens: TokenStream) {
        for token in tokens {
            match token {
                TokenTree::Ident(name) => _ = self.identifiers.insert(name.to_string()),
                TokenTree::Group(group) => self.note_identifiers(group.stream()),
                _ => {}
            }
        }
    }
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Use(it) => {
                self.note_use(&it.tree, Vec::new(), !matches!(it.vis, syn::Visibility::Inherited))
            }
            Item::Struct(syn::ItemStruct { ident, .. })
            | Item::Enum(syn::ItemEnum { ident, .. })
            | Item::Type(syn::ItemType { ident, .. })
            | Item::Trait(syn::ItemTrait { ident, .. }) => _ = self.types.insert(ident.to_string()),
            _ => {}
        }
        visit::visit_item(self, item);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.paths.push(path.segments.iter().map(|step| step.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }
}

fn is_for_tests(item: &TokenStream) -> bool {
    let attributes = |input: syn::parse::ParseStream| {
        Ok((Attribute::parse_outer(input)?, input.parse::<TokenStream>()?).0)
    };
    let is_test = |it: &Attribute| it.meta.to_token_stream().to_string() == "cfg (test)";
    syn::parse::Parser::parse2(attributes, item.clone()).unwrap().iter().any(is_test)
}

/// The crate, with `code` added to the module at `path`.
fn with_code(path: &str, code: &str) -> Crate {
    let mut all = Crate::read();
    let module = all.0.get_mut(&Vec::from_iter(path.split('/').map(String::from))).unwrap();
    module.visit_item(&syn::parse_str(code).unwrap());
    module.note_identifiers(code.parse().unwrap());
    all
}

#[test]
fn imports_point_down() {
    assert_eq!(Crate::read().upward_imports(), []);
    for code in [
        "use crate::{Error, Locker};",
        "use crate::driver::Clock as C;",
        "fn f(_: super::super::manager::Output) {}",
    ] {
        assert_eq!(with_code("transport/lane", code).upward_imports().len(), 1, "{code}");
    }
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    assert_eq!(Crate::read().circles(), BTreeSet::new());
    assert!(!with_code("transport/fragment", "use crate::transport::Outbox;").circles().is_empty());
}

#[test]
fn the_lock_manager_knows_nothing_of_servers_slots_or_redis() {
    assert_eq!(Crate::read().leaks_into_the_manager(), [""; 0]);
    for code in [
        "use crate::protocol::ServerId;",
        "fn f(slot: u16) {}",
        "use crate::protocol::Reply;",
        "use crate::stores::record;",
        "use redis::Value;",
    ] {
        assert!(!with_code("manager/pickers", code).leaks_into_the_manager().is_empty(), "{code}");
    }
}

#[test]
fn the_transport_knows_nothing_of_votes_or_waiters() {
    assert_eq!(
        Crate::read().mentions(&["transport"], &["quorum", "member", "vote", "waiter", "ancestor"]),
        []
    );
}

/// That is what lets the simulation run it.
#[test]
fn the_engine_has_no_io_and_no_threads() {
    let engine = ["engine", "manager", "replication", "transport"];
    assert_eq!(
        Crate::read().mentions(
            &engine,
            &[
                "tokio",
                "tracing",
                "events",
                "mutex",
                "channel",
                "thread",
                "systemtime",
                "since_1970"
            ]
        ),
        []
    );
}

/// The attribute's helper traits are exempt, because users read their names in compile errors.
#[test]
fn each_type_name_has_one_meaning() {
    let (all, mut seen) = (Crate::read(), BTreeSet::new());
    let modules = all.0.iter().filter(|(path, _)| path.first().is_none_or(|it| it != "private"));
    let repeated = modules.flat_map(|(_, module)| &module.types).filter(|name| !seen.insert(*name));
    assert_eq!(Vec::from_iter(repeated), Vec::<&String>::new());
}
