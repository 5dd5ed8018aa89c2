-- Reads a primary's marker, or replaces it unless another locker has changed it since it was read.
--
-- KEYS   the marker; or nothing, to read only the time
-- ARGV   nothing; or the value that was read, with "" for none, and the value to write
-- Reply  { the value that the marker now has, the time in µs }

local call, key, time = redis.call, KEYS[1], redis.call('TIME')
local value = key and call('MGET', key)[1] or ''
if value == ARGV[1] then
  -- A full server allows DEL as a script's first write, and then allows SET too.
  call('DEL', key)
  call('SET', key, ARGV[2])
  value = ARGV[2]
end
return { value, time[1] * 1000000 + time[2] }
