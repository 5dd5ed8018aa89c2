//! `ROWS` narrows a run to some workloads, for measuring one change at a time. It lists parts of their
//! names, with `|` between them.

pub fn are_narrowed() -> bool {
    std::env::var_os("ROWS").is_some()
}

pub fn is_chosen(workload: &str) -> bool {
    std::env::var("ROWS").map_or(true, |parts| parts.split('|').any(|part| workload.contains(part)))
}
