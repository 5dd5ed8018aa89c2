-- Extends the keys that still bear their lease's token.
--
-- KEYS   each operation's keys in turn
-- ARGV   for each operation: a key count, the stamp (its record up to the end of the token), and
--        a TTL in ms
-- Reply  a note, { position }, for each key that does not bear the token

local call, sub, KEYS, ARGV = redis.call, string.sub, KEYS, ARGV
-- `unpack` fails at 8,000 values.
local CHUNK = 1000

local notes = {}
local at, op_end, stamp, ttl = 1, 0, nil, nil
for from = 1, #KEYS, CHUNK do
  local to = math.min(from + CHUNK - 1, #KEYS)
  local values = call('MGET', unpack(KEYS, from, to))
  for index = from, to do
    if index > op_end then
      op_end, stamp, ttl, at = op_end + ARGV[at], ARGV[at + 1], ARGV[at + 2], at + 3
    end
    local value = values[index - from + 1]
    if value and sub(value, 1, #stamp) == stamp then
      call('PEXPIRE', KEYS[index], ttl)
    else
      notes[#notes + 1] = { index }
    end
  end
end
return notes
