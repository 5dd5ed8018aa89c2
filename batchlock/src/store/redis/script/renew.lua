-- Extends the keys and the rows that still bear their lease's token.
--
-- KEYS   each operation's keys in turn
-- ARGV   for each operation: a key count, the stamp (its record up to the end of the token), and
--        a TTL in ms
-- Reply  a note, { position }, for each key that does not bear the token

local call, sub, KEYS, ARGV = redis.call, string.sub, KEYS, ARGV
-- `unpack` fails at 8,000 values.
local CHUNK = 1000

-- Each permit is a lease, so one large value may be named a thousand times.
local distinct, values = {}, {}
for _, key in ipairs(KEYS) do
  if not values[key] then
    distinct[#distinct + 1], values[key] = key, ''
  end
end
for from = 1, #distinct, CHUNK do
  local found = call('MGET', unpack(distinct, from, math.min(from + CHUNK - 1, #distinct)))
  for offset = 1, #found do
    values[distinct[from + offset - 1]] = found[offset] or ''
  end
end

local notes, shares = {}, open_shares()
local at, op_end, stamp, ttl = 1, 0, nil, nil
for index, key in ipairs(KEYS) do
  if index > op_end then
    op_end, stamp, ttl, at = op_end + ARGV[at], ARGV[at + 1], ARGV[at + 2], at + 3
  end
  if sub(values[key], 1, #stamp) == stamp then
    call('PEXPIRE', key, ttl)
  elseif not shares.extend(shares.read(key, values[key]), stamp:match(' (%S+)'), ttl) then
    notes[#notes + 1] = { index }
  end
end
shares.save()
return notes
