//! What the compiler says about mistakes. `TRYBUILD=overwrite` rewrites the snapshots.

#[test]
fn mistakes_get_errors_that_name_the_fix() {
    trybuild::TestCases::new().compile_fail("tests/ui/*.rs");
}
