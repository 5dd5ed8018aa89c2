-- Releases keys, sets this locker's rows in the queues, and acquires keys, in that order.
--
-- KEYS   each operation's keys in turn; then, if declared, the queues and the fence counter
-- ARGV   the five values read just below; then for each
--          release  a key count, and the stamp: its record up to the end of the token
--          row      "post", "withdraw" or "last" (to withdraw, and stop beating), and a rank
--          acquire  a key count, the record, a TTL in ms, and "<rank> <whether to enqueue>"
-- Reply  { clock, fence, whether MSETEX works, notes }. A note is { position } for a key that a
--        release missed, or for a refusal { position, { ttl, value } or nil, keys already owned,
--        whether nobody is ahead }.
--        If there is nothing more to say: one number, which is both the clock and the fence, or 0.
--
-- Redis does not roll a script back, so each operation checks everything before it writes.

local call, unpack, sub, KEYS, ARGV = redis.call, unpack, string.sub, KEYS, ARGV
-- `unpack` fails at 8,000 values.
local CHUNK = 1000

local me, use_msetex = ARGV[1], ARGV[2] == '1'
-- Where the keys of the releases, the rows and the acquires end in KEYS.
local last_released, last_row, last_key = ARGV[3] + 0, ARGV[4] + 0, ARGV[5] + 0
local queues_key, fence_key = KEYS[last_key + 1], KEYS[last_key + 2]
-- The next argument to read.
local at = 6
local notes = {}

-- Runs DEL or EXISTS on KEYS[first..last].
---@param command 'DEL'|'EXISTS'
---@param first integer
---@param last integer
---@return integer
local function count(command, first, last)
  local total = 0
  for from = first, last, CHUNK do
    local to = last - from < CHUNK and last or from + CHUNK - 1
    total = total + call(command, unpack(KEYS, from, to))
  end
  return total
end

-- 1. Release the keys that still bear their operation's stamp.

local is_missing = {}
local op_end, stamp, known_record = 0, nil, nil
for from = 1, last_released, CHUNK do
  local to = last_released - from < CHUNK and last_released or from + CHUNK - 1
  local values = call('MGET', unpack(KEYS, from, to))
  for index = from, to do
    if index > op_end then
      op_end, stamp, known_record, at = op_end + ARGV[at], ARGV[at + 1], nil, at + 2
    end
    local value = values[index - from + 1]
    if value == known_record or value and sub(value, 1, #stamp) == stamp then
      known_record = value
    else
      is_missing[index], notes[#notes + 1] = true, { index }
    end
  end
end
if notes[1] then
  for index = 1, last_released do
    if not is_missing[index] then
      call('DEL', KEYS[index])
    end
  end
else
  count('DEL', 1, last_released)
end

-- 2. Most calls meet no holder and no waiter, and never open the queues. The queues follow the
-- acquires' keys in KEYS, so one command shows that. A waiter for some other key costs one read.

local found, texts = queues_key and count('EXISTS', last_row + 1, last_key + 1) or 0, nil
if found > 0 and (last_key == last_row or call('EXISTS', queues_key) == 1) then
  found, texts = found - 1, read_queues(queues_key, KEYS, last_key)
end
local is_flat = last_row == last_released and found == 0 and not texts
if is_flat and last_key == last_row and not notes[1] then
  return 0
end

local time = call('TIME')
local clock, fence = time[1] * 1000000 + time[2], 0
local queues, find_refusal = nil, nil

if not is_flat then
  queues = open_queues(queues_key, texts or {}, clock, me)
  for index = 1, last_released do
    if not is_missing[index] then
      queues.note_freed(KEYS[index])
    end
  end
  for index = last_released + 1, last_row do
    if ARGV[at] == 'post' then
      queues.post(KEYS[index], ARGV[at + 1], true)
    else
      queues.withdraw(KEYS[index], ARGV[at + 1])
    end
    if ARGV[at] == 'last' then
      queues.stop_beating()
    end
    at = at + 2
  end

  -- The position of the first key that is someone else's or promised to someone else, and how
  -- many keys an earlier copy of this same acquire took. Those count as free.
  ---@param first integer
  ---@param last integer
  ---@param record string
  ---@param rank string
  ---@return integer?
  ---@return integer
  function find_refusal(first, last, record, rank)
    local has_holders = found > 0 and count('EXISTS', first, last) > 0
    local own_stamp, refusal, owned = record:match('^%S+ %S+ '), nil, 0
    for from = first, last, CHUNK do
      local to = math.min(from + CHUNK - 1, last)
      local values = has_holders and call('MGET', unpack(KEYS, from, to)) or {}
      for index = from, to do
        local key, value = KEYS[index], values[index - from + 1]
        if value and sub(value, 1, #own_stamp) == own_stamp then
          owned = owned + 1
        elseif not refusal then
          -- MGET does not see a key of another type.
          local is_held = value or has_holders and call('EXISTS', key) == 1
          refusal = (is_held or queues.has_someone_ahead(key, rank)) and index or nil
        end
      end
    end
    return refusal, owned
  end
end

-- 3. Acquire each batch whole, or not at all.

local first, has_refused = last_row + 1, false
while first <= last_key do
  local last, record, ttl = first + ARGV[at] - 1, ARGV[at + 1], ARGV[at + 2]
  local refusal, owned, rank, enqueue = nil, nil, nil, nil
  if not is_flat then
    rank, enqueue = ARGV[at + 3]:match('(%S+) (%S+)')
    refusal, owned = find_refusal(first, last, record, rank)
  end

  if refusal then
    local key = KEYS[refusal]
    local ttl_left, is_first = call('PTTL', key), queues.has_someone_ahead(key, rank) and 0 or 1
    local occupant = ttl_left ~= -2 and { ttl_left, call('MGET', key)[1] }
    notes[#notes + 1], has_refused = { refusal, occupant, owned, is_first }, true
    if enqueue == 'true' then
      queues.post(key, rank, false)
    end
  else
    -- Every grant of one call shares a fence, since no key is granted twice.
    if fence == 0 then
      fence = clock
      local latest = tonumber(call('SET', fence_key, string.format('%d', fence), 'GET')) or 0
      if latest >= fence then
        fence = latest + 1
        call('SET', fence_key, string.format('%d', fence))
      end
    end
    -- Each command sets the TTL with the value, so no failure can leave a lock without one.
    while use_msetex and first < last do
      local args, size, to = {}, 0, math.min(first + CHUNK - 1, last)
      for index = first, to do
        args[size + 1], args[size + 2], size = KEYS[index], record, size + 2
      end
      args[size + 1], args[size + 2] = 'PX', ttl
      use_msetex = redis.pcall('MSETEX', string.format('%d', size / 2), unpack(args)) == 1
      first = use_msetex and to + 1 or first
    end
    for index = first, last do
      call('SET', KEYS[index], record, 'PX', ttl)
    end
  end
  first, at = last + 1, at + 4
end

-- 4. Save the queues, and reply.

if not is_flat then
  -- A demoted primary would go on answering "busy", or a ping, if those wrote nothing.
  queues.save(has_refused or last_row > last_released)
end
if notes[1] or fence ~= clock or use_msetex ~= (ARGV[2] == '1') then
  return { clock, fence, use_msetex and 1 or 0, notes }
end
return fence
