-- Renewals and releases, which touch only the keys that still bear the caller's token.
--
-- Arguments: a key count, a stamp (the record up to the end of its token), and to renew, a TTL.

local is_missing = {}
local op_end, stamp, renew_for, known_record = 0, nil, nil, nil
for from = 1, owned_count, CHUNK do
  local values = call('MGET', unpack(KEYS, from, chunk_end(from, owned_count)))
  for offset = 1, #values do
    local index, value = from + offset - 1, values[offset]
    if index > op_end then
      op_end, stamp, renew_for, known_record = op_end + ARGV[at], ARGV[at + 1], ARGV[at + 2], nil
      at = at + (mode == 'renew' and 3 or 2)
    end
    if value == known_record or value and value:sub(1, #stamp) == stamp then
      known_record = value
      if mode == 'renew' then
        call('PEXPIRE', KEYS[index], renew_for)
      end
    else
      is_missing[index], notes[#notes + 1] = true, { index }
    end
  end
end

if mode == 'renew' then
  return reply()
elseif not notes[1] then
  count('DEL', 1, owned_count)
else
  for index = 1, owned_count do
    if not is_missing[index] then
      call('DEL', KEYS[index])
    end
  end
end

