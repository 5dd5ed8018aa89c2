-- The files of this folder are joined into one script: prelude, lines, locks, errands, main.
--
-- KEYS: each operation's keys in turn, then the fence counter and the lines, if declared.
-- ARGV: the header below, then for each operation its name, its key count and its arguments.
--
-- Redis does not roll a script back, so each operation checks everything before it writes.

local call, try, sub, format, unpack = redis.call, redis.pcall, string.sub, string.format, unpack

local me, process, channels = ARGV[1], ARGV[2], ARGV[3]
local use_msetex = ARGV[5] == '1'
local HEADER = 5

local fence_key, lines_key
if ARGV[4] == '1' then
  fence_key, lines_key = KEYS[#KEYS - 1], KEYS[#KEYS]
end

-- `unpack` fails at 8,000 values.
local CHUNK = 1000

local function chunk_end(from, last)
  return last - from < CHUNK and last or from + CHUNK - 1
end

local clock = 0

local function now_us()
  if clock == 0 then
    local time = call('TIME')
    clock = time[1] * 1000000 + time[2]
  end
  return clock
end

-- {ttl, value} for a key that exists, where the value is false unless the key is a string.
local function occupant(key)
  local ttl = call('PTTL', key)
  return ttl ~= -2 and { ttl, call('MGET', key)[1] }
end

