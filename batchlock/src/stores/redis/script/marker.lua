-- Replaces a primary's marker, unless another locker has changed it since it was read.
--
-- KEYS   the marker
-- ARGV   the value that was read, or "" for none; and the value to write
-- Reply  { the value that the marker now has }

local call, key = redis.call, KEYS[1]
if (call('MGET', key)[1] or '') == ARGV[1] then
  -- A full server allows DEL as a script's first write, and then allows SET too.
  call('DEL', key)
  call('SET', key, ARGV[2])
end
return call('MGET', key)
