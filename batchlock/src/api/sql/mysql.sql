-- batchlock's fence for MySQL and MariaDB. It is safe to run again.
CREATE TABLE IF NOT EXISTS batchlock_fences (
  key_hash BINARY(16) PRIMARY KEY,
  -- The fence of the latest exclusive holder, or 0 if the key has had only readers.
  fence BIGINT NOT NULL,
  -- In UTC.
  recorded_at DATETIME(6) NOT NULL
) ENGINE = InnoDB;

-- The command-line client would end a procedure at its first semicolon, and a driver cannot send
-- DELIMITER. So each body lies between two quotes that the client sees and every server skips.

CREATE PROCEDURE IF NOT EXISTS batchlock_fence(token LONGBLOB)
SQL SECURITY INVOKER
-- Call this first in a transaction. It locks each key's row until the transaction ends, and fails
-- if a later exclusive holder has recorded its fence there.
/*!999999 " */ BEGIN
  DECLARE malformed CONDITION FOR SQLSTATE 'LK002';
  DECLARE message VARCHAR(128) CHARACTER SET latin1
    DEFAULT 'batchlock: the fence token is malformed; pass the whole text of fence_token()';
  DECLARE entry VARCHAR(50) CHARACTER SET latin1 COLLATE latin1_bin;
  DECLARE previous, hash BINARY(16);
  DECLARE own, latest, visible BIGINT;
  -- The entries have 50 bytes each, and lie between these two positions.
  DECLARE entries_start INT DEFAULT 12;
  DECLARE entries_end INT DEFAULT LENGTH(token) - 2;
  DECLARE entry_start INT DEFAULT entries_start;

  IF token IS NULL OR LEFT(token, 11) <> 'batchlock1:' OR RIGHT(token, 4) <> ':end' THEN
    SIGNAL malformed SET MESSAGE_TEXT = message;
  END IF;

  -- First every row is locked, and none is read. Under REPEATABLE READ, the first plain read fixes
  -- the transaction's snapshot, and that must come after the last wait.
  WHILE entry_start < entries_end DO
    SET entry = SUBSTRING(token, entry_start, 50), entry_start = entry_start + 50;
    IF entry NOT REGEXP _latin1'^[0-9a-f]{32}[xs][0-9]{16}:' THEN
      SIGNAL malformed SET MESSAGE_TEXT = message;
    END IF;
    SET hash = UNHEX(LEFT(entry, 32));
    -- Every transaction takes its rows in the order of their hashes, so no two can deadlock.
    IF hash <= previous THEN
      SIGNAL malformed SET MESSAGE_TEXT = message;
    END IF;
    SET previous = hash;

    -- If the row exists, the first of these takes an exclusive lock on it, and the second a shared
    -- one. A locking read would also lock the gap where a missing row belongs.
    IF SUBSTRING(entry, 33, 1) = 'x' THEN
      INSERT INTO batchlock_fences VALUES (hash, 0, UTC_TIMESTAMP(6))
      ON DUPLICATE KEY UPDATE fence = fence;
    ELSE
      INSERT IGNORE INTO batchlock_fences VALUES (hash, 0, UTC_TIMESTAMP(6));
    END IF;
  END WHILE;

  SET entry_start = entries_start;
  WHILE entry_start < entries_end DO
    SET entry = SUBSTRING(token, entry_start, 50), entry_start = entry_start + 50;
    SET hash = UNHEX(LEFT(entry, 32)), own = SUBSTRING(entry, 34, 16);

    SELECT fence INTO latest FROM batchlock_fences WHERE key_hash = hash LOCK IN SHARE MODE;
    IF latest > own THEN
      SET message = CONCAT('batchlock: the lock was lost, and a later holder has used its key (fence ',
        latest, ', after ', own, '); roll back');
      SIGNAL SQLSTATE 'LK001' SET MESSAGE_TEXT = message;
    END IF;

    -- A locking read sees the latest commit, and a plain one sees the snapshot.
    SELECT COALESCE(MAX(fence), 0) INTO visible FROM batchlock_fences WHERE key_hash = hash;
    IF visible <> latest THEN
      SIGNAL SQLSTATE 'LK003' SET MESSAGE_TEXT =
        'batchlock: this transaction''s snapshot misses an earlier holder''s writes; roll back, and call batchlock_fence before any read';
    END IF;

    IF SUBSTRING(entry, 33, 1) = 'x' THEN
      UPDATE batchlock_fences SET fence = own, recorded_at = UTC_TIMESTAMP(6) WHERE key_hash = hash;
    END IF;
  END WHILE;
END /*!999999 " */;

CREATE PROCEDURE IF NOT EXISTS batchlock_prune_fences(age_in_seconds BIGINT)
SQL SECURITY INVOKER
-- Deletes the rows that were last recorded more than this long ago, and skips those that are in
-- use. One DELETE for them all would lock every row that it passed.
/*!999999 " */ BEGIN
  DECLARE cutoff DATETIME(6) DEFAULT UTC_TIMESTAMP(6) - INTERVAL age_in_seconds SECOND;
  DECLARE hash VARBINARY(16) DEFAULT '';
  DECLARE is_unused INT;
  DECLARE EXIT HANDLER FOR NOT FOUND BEGIN END;

  LOOP
    SELECT key_hash INTO hash FROM batchlock_fences WHERE key_hash > hash AND recorded_at < cutoff
    ORDER BY key_hash LIMIT 1;
    SELECT COUNT(*) INTO is_unused FROM batchlock_fences WHERE key_hash = hash
    FOR UPDATE SKIP LOCKED;
    IF is_unused THEN
      DELETE FROM batchlock_fences WHERE key_hash = hash AND recorded_at < cutoff;
    END IF;
  END LOOP;
END /*!999999 " */;
