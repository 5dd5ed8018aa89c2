-- Extends the exclusive keys and the shares that still bear their lease's token.
--
-- KEYS   the keys of the exclusive leases, and then one key for each share; then, if they are
--        declared, the queues and the fence counter
-- ARGV   where the exclusive keys and the shares end in KEYS, and a fence to raise the counter to;
--        then for each
--          exclusive lease  a key count, its stamp (its record up to the end of its owner), and a
--                           TTL in ms
--          share            its owner, and a TTL in ms
-- Reply  a note, { position }, for each key that does not bear the token

local call, sub, KEYS, ARGV = redis.call, string.sub, KEYS, ARGV
-- `unpack` fails at 8,000 values.
local CHUNK = 1000

local notes, last_exclusive, last_key = {}, ARGV[1] + 0, ARGV[2] + 0
local at, op_end, stamp, ttl = 4, 0, nil, nil
for from = 1, last_exclusive, CHUNK do
  local to = math.min(from + CHUNK - 1, last_exclusive)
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

-- This comes after those writes, because a full server refuses SET only as a script's first write.
local counter, fence = KEYS[last_key + 2], ARGV[3]
if counter and (tonumber(call('MGET', counter)[1]) or 0) < fence + 0 then
  call('SET', counter, fence)
end
if last_exclusive == last_key then
  return notes
end

local shares = open_shares()
for index = last_exclusive + 1, last_key do
  if not shares.extend(shares.read(KEYS[index]), ARGV[at], ARGV[at + 1]) then
    notes[#notes + 1] = { index }
  end
  at = at + 2
end
return notes
