-- batchlock's fence for PostgreSQL. It is one statement, and is safe to run again.
DO $migration$
BEGIN
  -- Instances that start together run this one at a time.
  PERFORM pg_advisory_xact_lock(hashtext('batchlock_fences'));

  CREATE TABLE IF NOT EXISTS batchlock_fences (
    key_hash uuid PRIMARY KEY,
    -- The fence of the latest exclusive holder, or 0 if the key has had only readers.
    fence bigint NOT NULL,
    recorded_at timestamptz NOT NULL
  );

  -- Call this first in a transaction. It locks each key's row until the transaction ends, and
  -- fails if a later exclusive holder has recorded its fence there.
  CREATE OR REPLACE FUNCTION batchlock_fence(token text) RETURNS boolean
  LANGUAGE plpgsql
  SET search_path FROM CURRENT
  -- A plan that was made while the table was small would scan it for every key.
  SET enable_seqscan = off
  AS $function$
  DECLARE
    malformed CONSTANT text :=
      'batchlock: the fence token is malformed; pass the whole text of fence_token()';
    entry text;
    previous uuid;
    hash uuid;
    own bigint;
    latest bigint;
  BEGIN
    -- At the higher levels the transaction's snapshot is taken before this function waits for its
    -- rows. A writer would then miss what the readers before it have committed.
    IF current_setting('transaction_isolation') NOT IN ('read committed', 'read uncommitted') THEN
      RAISE EXCEPTION USING ERRCODE = 'LK003', MESSAGE = format(
        'batchlock: the fence is not safe at %s; begin the transaction with ISOLATION LEVEL READ COMMITTED',
        upper(current_setting('transaction_isolation')));
    END IF;
    IF token IS NULL OR token COLLATE "C" !~ '^batchlock1:([0-9a-f]{32}[xs][0-9]{16}:)*end$' THEN
      RAISE EXCEPTION USING ERRCODE = 'LK002', MESSAGE = malformed;
    END IF;

    FOREACH entry IN ARRAY string_to_array(left(substr(token, 12), -4), ':') LOOP
      hash := left(entry, 32)::uuid;
      own := right(entry, 16)::bigint;
      -- Every transaction takes its rows in the order of their hashes, so no two can deadlock.
      IF hash <= previous THEN
        RAISE EXCEPTION USING ERRCODE = 'LK002', MESSAGE = malformed;
      END IF;
      previous := hash;

      IF substr(entry, 33, 1) = 'x' THEN
        INSERT INTO batchlock_fences AS stored VALUES (hash, own, clock_timestamp())
        ON CONFLICT (key_hash) DO UPDATE
        SET fence = greatest(stored.fence, own), recorded_at = excluded.recorded_at
        RETURNING stored.fence INTO latest;
      ELSE
        LOOP
          SELECT fence INTO latest FROM batchlock_fences WHERE key_hash = hash FOR SHARE;
          EXIT WHEN FOUND;
          INSERT INTO batchlock_fences VALUES (hash, 0, clock_timestamp()) ON CONFLICT DO NOTHING;
        END LOOP;
      END IF;

      IF latest > own THEN
        RAISE EXCEPTION USING ERRCODE = 'LK001', MESSAGE = format(
          'batchlock: the lock was lost, and a later holder has used its key (fence %s, after %s); roll back',
          latest, own);
      END IF;
    END LOOP;
    -- Some drivers cannot read a result of the type void.
    RETURN true;
  END
  $function$;

  -- Deletes the rows that were last recorded more than this long ago, and returns their number.
  -- It skips the rows that are in use.
  CREATE OR REPLACE FUNCTION batchlock_prune_fences(age interval) RETURNS bigint
  LANGUAGE sql
  SET search_path FROM CURRENT
  AS $function$
    WITH deleted AS (
      DELETE FROM batchlock_fences WHERE key_hash IN (
        SELECT key_hash FROM batchlock_fences
        WHERE recorded_at < statement_timestamp() - age
        FOR UPDATE SKIP LOCKED
      )
      RETURNING 1
    )
    SELECT count(*) FROM deleted
  $function$;
END
$migration$;
