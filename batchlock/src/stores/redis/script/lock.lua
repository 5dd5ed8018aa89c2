-- Releases keys and shares, sets this locker's rows in the queues, and acquires keys, in that order.
--
-- KEYS   each operation's keys in turn; then, if they are declared, the queues and the fence counter
-- ARGV   the five values that are read below; then for each
--          release  a key count, and the stamp: the lease's record up to the end of its owner
--          share    "leave", and its owner
--          row      "post", "withdraw" or "last" (which also ends the heartbeat), and a priority
--          acquire  a key count, the record, and a TTL in ms
--        The last argument has a line for each acquire: "<priority> <whether to enqueue> <take>".
--        A take is "any <count>", "from <owner>", "move <owner>", "copy <owner>" or "all". Then comes,
--        for each key that is not exclusive, " <position in the batch> <mode> <owner> <kind>". The
--        kind is "new" to add a share, "join" to confirm one that exists, or "extend" to renew it too.
-- Reply  { lowest fence, fence, clock, notes }. A note is { position } for a key that was missing,
--        or that "any" took. For a refusal it is { position, { ttl, value } or nil, the number of
--        keys already owned, whether nobody is ahead, usage }.
--        With no notes, the reply may be shorter: "<lowest fence> <fence>" if the fence is also the
--        clock, or 0 if the call only released keys.
--
-- Redis does not roll a script back, so each operation checks everything before it writes.
--
-- Most calls end with step 2. Their cost is mostly what Lua allocates: each string and table, and
-- each local that a function captures. So the next three functions capture no local.
--
-- The scripts print numbers with "%.0f", because "%d" takes a C long, which may have only 32 bits.

-- Runs DEL or EXISTS on KEYS[first..last], 1,000 keys at a time: `unpack` fails at 8,000 values.
---@param command 'DEL'|'EXISTS'
---@param first integer
---@param last integer
---@return integer
local function count(command, first, last)
  local total = 0
  for from = first, last, 1000 do
    total = total + redis.call(command, unpack(KEYS, from, last - from < 1000 and last or from + 999))
  end
  return total
end

-- Takes the call's fences, and returns the lowest and the highest. A call owns the fences since the
-- previous call's, up to 1 ms' worth. All its grants share them, because a call never grants an
-- exclusive key twice.
---@param counter string
---@param clock integer
---@return integer, integer
local function take_fences(counter, clock)
  local stored = redis.call('SET', counter, string.format('%.0f', clock), 'GET')
  local latest = tonumber(stored) or clock - 1
  if latest < clock then
    return latest < clock - 1000 and clock - 999 or latest + 1, clock
  end
  -- From 2^53 on, adding 1 no longer changes a Lua number.
  local can_grow = latest + 1 < 2 ^ 53
  redis.call('SET', counter, can_grow and string.format('%.0f', latest + 1) or stored)
  if not can_grow then
    error('the fence counter is full')
  end
  return latest + 1, latest + 1
end

-- Gives KEYS[first..last] the record. Each command sets the TTL with the value, so no failure can
-- leave a lock without one. MSETEX would be faster, but an atomic slot migration loses what it
-- writes, and an older replica skips it and still confirms WAIT.
---@param first integer
---@param last integer
---@param record string
---@param ttl string
local function write(first, last, record, ttl)
  local call, keys = redis.call, KEYS
  for index = first, last do
    -- Without GET, each reply would be a table.
    call('SET', keys[index], record, 'PX', ttl, 'GET')
  end
end

local call, unpack, find, KEYS, ARGV = redis.call, unpack, string.find, KEYS, ARGV
local CHUNK = 1000

local me = ARGV[1]
-- Where the keys of the releases, of the shares and rows, and of the acquires end in KEYS.
local last_released, last_row, last_key = ARGV[2] + 0, ARGV[3] + 0, ARGV[4] + 0
-- Whether each acquire takes all its keys, exclusively.
local is_plain = ARGV[5] == '1'
local queues_key, fence_key = KEYS[last_key + 1], KEYS[last_key + 2]
-- The next argument to read.
local at = 6
local notes = {}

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
    if value == known_record or value and find(value, stamp, 1, true) == 1 then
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

-- 2. Most calls meet no holder and no waiter, and never open the queues. The queues' hash follows
--    the acquires' keys in KEYS, so one EXISTS covers both. A waiter for some other key costs one
--    more read.

local found, texts = queues_key and count('EXISTS', last_row + 1, last_key + 1) or 0, nil
if found > 0 and (last_key == last_row or call('EXISTS', queues_key) == 1) then
  found, texts = found - 1, read_queues(queues_key, KEYS, last_key)
end
local is_flat = is_plain and last_row == last_released and found == 0 and not texts
if is_flat and last_key == last_row and not notes[1] then
  return 0
end

local time = call('TIME')
local clock, lowest, fence, first = time[1] * 1000000 + time[2], 0, 0, last_row + 1
if is_flat then
  if first <= last_key then
    lowest, fence = take_fences(fence_key, clock)
  end
  while first <= last_key do
    local last = first + ARGV[at] - 1
    write(first, last, ARGV[at + 1], ARGV[at + 2])
    first, at = last + 1, at + 3
  end
  if not notes[1] and fence == clock then
    return string.format('%.0f %.0f', lowest, fence)
  end
  return { lowest, fence, clock, notes }
end

-- 3. Leave the shares, and set the rows.

local queues, shares = open_queues(queues_key, texts or {}, clock, me), open_shares()
-- A refusal or a ping must write something. Otherwise a demoted primary would go on answering them.
local must_write = false
for index = 1, last_released do
  if not is_missing[index] then
    queues.note_freed(KEYS[index])
  end
end
for index = last_released + 1, last_row do
  local key, change, value = KEYS[index], ARGV[at], ARGV[at + 1]
  if change == 'leave' and shares.remove(shares.read(key), value) then
    queues.note_freed(key)
  elseif change == 'leave' then
    notes[#notes + 1] = { index }
  elseif change == 'post' then
    queues.post(key, value, true)
  else
    queues.withdraw(key, value)
  end
  if change == 'last' then
    queues.remove_heartbeat()
  end
  must_write, at = must_write or change ~= 'leave', at + 2
end
shares.save()

-- 4. Acquire. The keys and shares that an earlier copy of the same acquire took count as free.

---@alias Batch { first: integer, last: integer, record: string, ttl: string, priority: string,
---  enqueue: boolean }

---@alias WantedShare { wanted: number, owner: string, is_join: boolean, is_written: boolean }

-- Takes the call's fences, unless an earlier grant has.
local function ensure_fences()
  if fence == 0 then
    lowest, fence = take_fences(fence_key, clock)
  end
end

-- Reads the shares that a batch asks for, by position in KEYS.
---@param batch Batch
---@param terms string
---@return table<integer, WantedShare>
local function read_wanted_shares(batch, terms)
  local wanted_shares = {}
  for position, wanted, owner, kind in terms:gmatch('(%S+) (%S+) (%S+) (%S+)') do
    wanted_shares[batch.first + position] = {
      wanted = wanted + 0, owner = owner, is_join = kind ~= 'new', is_written = kind ~= 'join',
    }
  end
  return wanted_shares
end

-- Writes the batch's shares, and gives its other keys its record.
---@param batch Batch
---@param wanted_shares table<integer, WantedShare>
local function write_batch(batch, wanted_shares)
  local from = batch.first
  for index = batch.first, next(wanted_shares) and batch.last or 0 do
    local share = wanted_shares[index]
    if share then
      write(from, index - 1, batch.record, batch.ttl)
      from = index + 1
    end
    if share and share.is_written then
      local mode = share.wanted > 0 and 'permit' or 'shared'
      local details = batch.record:match('^%S+ %S+ (.*)')
      shares.add(KEYS[index], mode, share.owner, details, batch.ttl, clock)
    end
  end
  write(from, batch.last, batch.record, batch.ttl)
end

-- Returns the owner of each key of the batch that exists, by position, or true for a foreign key.
-- It skips the keys in `wanted_shares` that already have a list, whose values may be large.
---@param batch Batch
---@param wanted_shares table<integer, WantedShare>
---@return table<integer, string|true>
local function read_owners(batch, wanted_shares)
  local owners = {}
  local unread = (found > 0 or not is_plain) and count('EXISTS', batch.first, batch.last) or 0
  for index in pairs(wanted_shares) do
    unread = unread - (unread > 0 and shares.read(KEYS[index]) and 1 or 0)
  end
  for from = batch.first, unread > 0 and batch.last or 0, CHUNK do
    local to = math.min(from + CHUNK - 1, batch.last)
    for offset, value in ipairs(call('MGET', unpack(KEYS, from, to))) do
      local index = from + offset - 1
      if value and not (wanted_shares[index] and shares.read(KEYS[index], value)) then
        owners[index], unread = value:match('^batchlock/1 (%S+) ') or true, unread - 1
      end
    end
  end
  -- MGET does not see a key of another type.
  for index = batch.first, unread > 0 and batch.last or 0 do
    if not owners[index] and not (wanted_shares[index] and shares.read(KEYS[index])) then
      owners[index] = call('EXISTS', KEYS[index]) == 1 or nil
    end
  end
  return owners
end

-- Chooses which of the busy keys a batch should wait for. If it always chose the first of many, and
-- they were freed one by one in order, it would try again after each. So it waits for its own first
-- key, then for its last, and then for the middle one of those that are left.
---@param batch Batch
---@param refusals integer[]
---@return integer?
local function choose_refusal(batch, refusals)
  if #refusals <= 8 or refusals[1] == batch.first then
    return refusals[1]
  end
  return refusals[#refusals] == batch.last and batch.last or refusals[math.ceil(#refusals / 2)]
end

-- Takes every key or none. The rule for granting is that a key must have room for the mode that is
-- wanted, and nobody may be ahead in its queue.
---@param batch Batch
---@param own string
---@param terms string
local function take_all(batch, own, terms)
  local wanted_shares = read_wanted_shares(batch, terms)
  local owners, refusals, owned = read_owners(batch, wanted_shares), {}, 0
  for index = batch.first, batch.last do
    local key, share = KEYS[index], wanted_shares[index]
    local existing = share and not owners[index] and shares.find(shares.read(key), share.owner)
    if share and share.is_join and not existing then
      notes[#notes + 1] = { index }
      return
    elseif not share and owners[index] == own or existing and not share.is_join then
      owned = owned + 1
    else
      local has_room = not owners[index] and (not share or select(2, shares.look(key, share.wanted)))
      local is_busy = not has_room or queues.has_someone_ahead(key, batch.priority)
      refusals[#refusals + 1] = is_busy and index or nil
    end
  end

  local refusal = choose_refusal(batch, refusals)
  if refusal then
    local key = KEYS[refusal]
    local is_first = queues.has_someone_ahead(key, batch.priority) and 0 or 1
    local holder, usage = shares.one_holder(key)
    notes[#notes + 1], must_write = { refusal, holder, owned, is_first, usage }, true
    return batch.enqueue and queues.post(key, batch.priority, false)
  end
  ensure_fences()
  write_batch(batch, wanted_shares)
end

-- Takes the first `room` keys that the rule allows, and frees none.
---@param batch Batch
---@param own string
---@param room number
local function take_any(batch, own, room)
  local owners = read_owners(batch, {})
  for _, owner in pairs(owners) do
    room = room - (owner == own and 1 or 0)
  end
  for index = batch.first, batch.last do
    local is_new = room > 0 and not owners[index]
      and not queues.has_someone_ahead(KEYS[index], batch.priority)
    if is_new or owners[index] == own then
      ensure_fences()
      write(index, index, batch.record, batch.ttl)
      notes[#notes + 1], room = { index }, room - (is_new and 1 or 0)
    end
  end
  must_write = must_write or fence == 0
end

-- Takes over keys that all bear another owner's token. A key that is free is not accepted, because
-- it may have had another holder meanwhile. Only "from" takes a fence, and only "copy" leaves the old
-- owner its shares.
---@param batch Batch
---@param own string
---@param take 'from'|'move'|'copy'
---@param terms string
local function take_over(batch, own, take, terms)
  local old, share_terms = terms:match('(%S+)(.*)')
  local wanted_shares = read_wanted_shares(batch, share_terms)
  local owners = read_owners(batch, wanted_shares)
  for index = batch.first, batch.last do
    local share, can_take = wanted_shares[index], owners[index] == old or owners[index] == own
    if share then
      local list = shares.read(KEYS[index])
      can_take = list and list.mode == 'shared'
        and (shares.find(list, old) or shares.find(list, share.owner))
    end
    if not can_take then
      notes[#notes + 1], must_write = { index }, true
      return
    end
  end
  if take == 'from' then
    ensure_fences()
  end
  write_batch(batch, wanted_shares)
  for index, share in pairs(take == 'copy' and {} or wanted_shares) do
    if share.owner ~= old then
      shares.remove(shares.read(KEYS[index]), old)
    end
  end
  shares.save()
end

for priority, enqueue, take, terms in ARGV[#ARGV]:gmatch('(%S+) (%S+) (%S+) ?([^\n]*)') do
  local batch = {
    first = first, last = first + ARGV[at] - 1, record = ARGV[at + 1], ttl = ARGV[at + 2],
    priority = priority, enqueue = enqueue == 'true',
  }
  local own = batch.record:match(' (%S+)')
  if take == 'all' then
    take_all(batch, own, terms)
  elseif take == 'any' then
    take_any(batch, own, terms + 0)
  else
    take_over(batch, own, take, terms)
  end
  first, at = batch.last + 1, at + 3
end

queues.save(must_write, shares)
return { lowest, fence, clock, notes }
