-- The start of the lock script. It ends a call that has a single operation on exclusive keys, if that
-- meets no holder and no queue. A lone caller makes only such calls, and they have a short form,
-- because a script pays for each of its arguments. Any other call goes on to lock.lua.
--
-- KEYS   as in lock.lua. The short form has both helper keys, and at most 1,000 others
-- ARGV   for a release, the stamp; for an acquire, the record, a TTL in ms, and its line of terms
-- Reply  as in lock.lua

local call, unpack, KEYS, ARGV = redis.call, unpack, KEYS, ARGV

if #ARGV == 1 then
  local last, stamp = #KEYS - 2, ARGV[1]
  local values = call('EXISTS', KEYS[last + 1]) == 0 and call('MGET', unpack(KEYS, 1, last))
  local is_whole = values and values[1] and values[1]:find(stamp, 1, true) == 1
  for index = 2, is_whole and last or 0 do
    is_whole = is_whole and values[index] == values[1]
  end
  if is_whole then
    call('DEL', unpack(KEYS, 1, last))
    return 0
  end
  ARGV = { stamp:match(' (%x+)'), last, last, last, '1', last, stamp, '' }
end

-- Takes the call's fences, and returns the lowest and the highest, which it also prints. A call owns
-- the fences since the previous call's, up to 1 ms' worth. All its grants share them, because a call
-- never grants an exclusive key twice.
---@param counter string
---@param clock integer
---@return integer, integer, string
local function take_fences(counter, clock)
  local printed = print_micros(clock)
  local stored = call('SET', counter, printed, 'GET')
  local latest = tonumber(stored) or clock - 1
  if latest < clock then
    return latest < clock - 1000 and clock - 999 or latest + 1, clock, printed
  end
  -- From 2^53 on, adding 1 no longer changes a Lua number.
  local can_grow = latest + 1 < 2 ^ 53
  printed = can_grow and print_micros(latest + 1) or stored
  call('SET', counter, printed)
  if not can_grow then
    error('the fence counter is full')
  end
  return latest + 1, latest + 1, printed
end

-- Gives KEYS[first..last] the record. Each command sets the TTL with the value, so no failure can
-- leave a lock without one. MSETEX would be faster, but an atomic slot migration loses what it
-- writes, and an older replica skips it and still confirms WAIT.
---@param first integer
---@param last integer
---@param record string
---@param ttl string
local function write(first, last, record, ttl)
  for index = first, last do
    -- Without GET, each reply would be a table.
    call('SET', KEYS[index], record, 'PX', ttl, 'GET')
  end
end

if #ARGV == 3 then
  local last, record = #KEYS - 2, ARGV[1]
  if call('EXISTS', unpack(KEYS, 1, last + 1)) == 0 then
    local time = call('TIME')
    local clock = time[1] * 1000000 + time[2]
    local lowest, fence, printed = take_fences(KEYS[last + 2], clock)
    write(1, last, record, ARGV[2])
    return fence == clock and string.format('%s %d', printed, fence - lowest) or { lowest, fence, clock }
  end
  ARGV = { record:match(' (%x+)'), 0, 0, last, '1', last, record, ARGV[2], ARGV[3] }
end

