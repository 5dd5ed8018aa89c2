//! `batchlock sql`, and `BATCHLOCK_FENCE_TOKEN`.

use testkit::{Database, Dialect, Server};

use crate::support::*;

#[test]
fn sql_prints_each_migration_and_needs_no_server() {
    let print = |words| exits(0, batchlock("", words).env_remove("REDIS_URL"));
    assert_eq!(["sql postgres", "sql PostgreSQL"].map(print), [batchlock::sql::POSTGRES; 2]);
    assert_eq!(["sql mysql", "sql mariadb"].map(print), [batchlock::sql::MYSQL; 2]);
    assert_has(&exits(2, &mut batchlock("", "sql sqlite")), &["postgres", "mysql"]);
}

#[test]
fn a_script_is_fenced_by_its_token() {
    let server = Server::start();
    let token =
        |options| exits(0, &mut script(&server.url(), options, "printf %s $BATCHLOCK_FENCE_TOKEN"));
    let databases = [(Dialect::Postgres, "postgres", "SELECT"), (Dialect::Mysql, "mysql", "CALL")];
    for (dialect, name, verb) in databases {
        let database = Database::start(dialect);
        database.script(&exits(0, batchlock("", "sql").arg(name)));
        let visit = |token| {
            database.try_script(&format!("BEGIN; {verb} batchlock_fence('{token}'); COMMIT;"))
        };
        let (earlier, later) = (token("--shared a b"), token("a --permit b --limit 2"));
        visit(&earlier).and(visit(&later)).unwrap();
        assert_has(&visit(&earlier).unwrap_err(), &["a later holder"]);
    }
}

#[test]
fn a_token_that_no_program_could_be_given_is_left_out_and_not_inherited() {
    let server = Server::start();
    let length = |count: u32| {
        let keys = Vec::from_iter((0..count).map(|key| key.to_string())).join(" ");
        let mut command = script(&server.url(), &keys, "echo ${#BATCHLOCK_FENCE_TOKEN}");
        exits(0, command.env("BATCHLOCK_FENCE_TOKEN", "an outer command's"))
    };
    assert_eq!(length(2620), "131014\n");
    assert!(length(2621).starts_with("0\nbatchlock: BATCHLOCK_FENCE_TOKEN is not set"));
}
