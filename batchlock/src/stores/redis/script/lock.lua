-- Releases keys and shares, sets this locker's rows in the queues, and acquires keys, in that order.
-- single.lua runs first, and has the functions that write a grant.
--
-- KEYS   each operation's keys in turn; then, if they are declared, the queues and the fence counter
-- ARGV   the five values that are read below; then for each
--          release  a key count, and the stamp: the lease's record up to the end of its owner
--          share    "leave", and its owner
--          row      "post", "unless" (taken), "withdraw" or "last" (which also ends the heartbeat),
--                   and a priority
--          acquire  a key count, the record, and a TTL in ms
--        The last argument has a line for each acquire: "<priority> <if refused> <take>". If it is
--        refused, it may "leave", "enqueue" or "bid". A take is "any <count>", "from <owner>",
--        "move <owner>", "copy <owner>" or "all". Then comes, for each key that is not exclusive,
--        " <position in the batch> <mode> <owner> <kind>". The mode is as shares.lua reads it. The kind
--        is "new" to add a share, "join" to confirm one that exists, or "extend" to renew it too.
-- Reply  { lowest fence, fence, clock, notes... }. A note is { position } for a key that was missing,
--        or that "any" took, or for a row that "unless" posted. For a refusal it is { position, the
--        number of keys already owned, whether no other locker is ahead, what it has left, and then
--        what shares.one_holder returns }. It has left 0 for nothing, 1 for a row, or 2 for a bid too.
--        With no notes, the reply may be shorter: "<fence> <how far below it the lowest is>" if the
--        fence is also the clock, or 0 if the call only released keys.
--
-- Redis does not roll a script back, so each operation checks everything before it writes.
--
-- Most calls end with step 2. A call's cost is mostly its commands and what Lua allocates: each
-- string, table and function, and each local that a function captures. So the code for shares and
-- for queues is opened only if it is needed.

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

local find = string.find
local CHUNK = 1000

local me = ARGV[1]
-- Where the keys of the releases, of the shares and rows, and of the acquires end in KEYS.
local last_released, last_row, last_key = ARGV[2] + 0, ARGV[3] + 0, ARGV[4] + 0
-- Whether the call has only exclusive keys, and writes no row if each acquire gets all of its keys.
local is_plain = ARGV[5] == '1'
local queues_key, fence_key = KEYS[last_key + 1], KEYS[last_key + 2]
-- The next argument to read.
local at = 6
-- The reply. Its first three values are filled in last.
local notes = { 0, 0, 0, nil }

-- 1. Release the keys that still bear their operation's stamp.

local is_missing = nil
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
      is_missing = is_missing or {}
      is_missing[index], notes[#notes + 1] = true, { index }
    end
  end
end
for index = 1, is_missing and last_released or 0 do
  if not is_missing[index] then
    call('DEL', KEYS[index])
  elseif queues_key then
    -- This withdraws the caller's bid for the key.
    call('HDEL', queues_key, '\255' .. me .. ' ' .. KEYS[index])
  end
end
if not is_missing then
  count('DEL', 1, last_released)
end

-- 2. Most calls meet no holder and no waiter, and never open the queues. The queues' hash follows
--    the acquires' keys in KEYS, so one EXISTS covers both. A waiter for some other key costs one
--    more read.

-- This is false only if none of the acquires' keys exists.
local may_be_held, texts = true, nil
if is_plain then
  local found = queues_key and count('EXISTS', last_row + 1, last_key + 1) or 0
  texts = found > 0 and read_queues(queues_key, KEYS, last_key)
  may_be_held = found > 1 or found == 1 and not texts and last_key > last_row and call('EXISTS', queues_key) == 0
elseif queues_key then
  texts = read_queues(queues_key, KEYS, last_key)
end
local is_flat = not may_be_held and not texts
if is_flat and last_key == last_row and not is_missing then
  return 0
end

local time = call('TIME')
local clock, first = time[1] * 1000000 + time[2], last_row + 1
local lowest, fence, printed_fence = 0, 0, nil
if is_flat then
  if first <= last_key then
    lowest, fence, printed_fence = take_fences(fence_key, clock)
  end
  at = at + 2 * (last_row - last_released)
  while first <= last_key do
    local last = first + ARGV[at] - 1
    write(first, last, ARGV[at + 1], ARGV[at + 2])
    first, at = last + 1, at + 3
  end
  if not is_missing and fence == clock then
    return string.format('%s %d', printed_fence, fence - lowest)
  end
  notes[1], notes[2], notes[3] = lowest, fence, clock
  return notes
end

-- 3. Leave the shares, and set the rows.

local queues, shares = open_queues(queues_key, texts or {}, clock, me), nil
-- A refusal or a ping must write something. Otherwise a demoted primary would go on answering them.
local must_write = false
-- The keys that this call has freed, and as false, those that it knows to be held exclusively.
local is_free = {}
-- The rows to post unless their keys are taken, each by its key's position in KEYS.
local rows_unless = {}
for index = 1, last_released do
  if not (is_missing and is_missing[index]) then
    is_free[KEYS[index]] = true
    queues.note_freed(KEYS[index])
  end
end
for index = last_released + 1, last_row do
  local key, change, value = KEYS[index], ARGV[at], ARGV[at + 1]
  if change == 'leave' then
    shares = shares or open_shares()
    if shares.remove(shares.read(key), value) then
      queues.note_freed(key)
    else
      notes[#notes + 1] = { index }
    end
  elseif change == 'post' then
    queues.post(key, value, true)
  else
    queues.withdraw(key, value)
    rows_unless[index] = change == 'unless' and value or nil
  end
  if change == 'last' then
    queues.remove_heartbeat()
  end
  must_write, at = must_write or change ~= 'leave', at + 2
end
local row_notes_end = #notes

-- 4. Acquire. The keys and shares that an earlier copy of the same acquire took count as free.

---@alias Batch { first: integer, last: integer, record: string, ttl: string, priority: string,
---  if_refused: 'leave'|'enqueue'|'bid', share_count: integer }

---@alias WantedShare { wanted: Wanted, owner: string, is_join: boolean, is_written: boolean }

---@type table<integer, WantedShare> the shares that the current batch asks for, by position in KEYS
local wanted_shares = {}
-- The keys that an acquire has taken exclusively, or has posted a row for.
local is_decided = {}
-- For each key, the priority of the row that a refusal has posted. Later acquires wait behind that one.
local own_rows = {}

-- Takes the call's fences, unless an earlier grant has.
local function ensure_fences()
  if fence == 0 then
    lowest, fence, printed_fence = take_fences(fence_key, clock)
  end
end

---@param batch Batch
---@return string
local function details_of(batch)
  return batch.record:match('^%S+ %S+ (.*)')
end

-- Writes the batch's shares among KEYS[from..to], and gives its other keys there its record.
---@param batch Batch
---@param from integer
---@param to integer
local function write_batch(batch, from, to)
  for index = from, to do
    local key, share = KEYS[index], wanted_shares[index]
    if not share then
      write(index, index, batch.record, batch.ttl)
      is_free[key], is_decided[key] = false, true
    elseif share.is_written then
      shares.add(key, share.wanted, share.owner, details_of(batch), batch.ttl, clock)
    end
  end
end

-- Returns the value of each key of the batch that exists, by position, or "" if it is no string. It
-- skips the keys of the wanted shares.
---@param batch Batch
---@return table<integer, string>
local function read_values(batch)
  local values = {}
  if not may_be_held or batch.share_count > batch.last - batch.first then
    return values
  end
  local unread = count('EXISTS', batch.first, batch.last)
  for index in pairs(wanted_shares) do
    unread = unread - (unread > 0 and call('EXISTS', KEYS[index]) or 0)
  end
  for from = batch.first, unread > 0 and batch.last or 0, CHUNK do
    local found = call('MGET', unpack(KEYS, from, math.min(from + CHUNK - 1, batch.last)))
    for offset = 1, #found do
      local index, value = from + offset - 1, found[offset]
      if value and not wanted_shares[index] then
        values[index], unread = value, unread - 1
      end
    end
  end
  -- MGET does not see a key of another type.
  for index = batch.first, unread > 0 and batch.last or 0 do
    if not values[index] and not wanted_shares[index] then
      values[index] = call('EXISTS', KEYS[index]) == 1 and '' or nil
    end
  end
  return values
end

---@param value string?
---@return string?
local function owner_in(value)
  return value and value:match('^batchlock/1 (%S+) ')
end

---@param key string
---@param batch Batch
---@return boolean
local function is_behind_own_row(key, batch)
  return own_rows[key] ~= nil and own_rows[key] < batch.priority + 0
end

-- Notes that a batch is refused, and leaves its row and its bid. It waits for one of the busy keys.
-- If it always chose the first of many, and they were freed one by one in order, it would try again
-- after each. So it waits for its own first key, then for its last, and then for the middle one of
-- those that are left.
---@param batch Batch
---@param busy integer[]
---@param values table<integer, string>
---@param owned integer
local function refuse(batch, busy, values, owned)
  local index = busy[1]
  if #busy > 8 and index ~= batch.first then
    index = busy[#busy] == batch.last and batch.last or busy[math.ceil(#busy / 2)]
  end
  local key, value = KEYS[index], values[index]
  local has_bid = batch.if_refused == 'bid' and is_free[key] and not value
  if has_bid then
    value = queues.accept_bid(key, function(record, ttl)
      ensure_fences()
      call('SET', key, record, 'PX', ttl, 'GET')
      return printed_fence
    end)
    queues.place_bid(key, batch)
  end
  local is_first = queues.has_someone_ahead(key, batch.priority) and 0 or 1
  local has_row = batch.if_refused ~= 'leave' and not is_behind_own_row(key, batch)
  local note = { index, owned, is_first, has_bid and 2 or has_row and 1 or 0, 'free', 0, nil, nil }
  if value and value ~= '' then
    note[5], note[7], note[8] = 'exclusive', call('PTTL', key), value
    if find(value, 'batchlock/1 ', 1, true) == 1 then
      is_free[key] = false
    end
  elseif value or wanted_shares[index] then
    shares = shares or open_shares()
    local wanted = wanted_shares[index] and wanted_shares[index].wanted or shares.wanted('exclusive')
    note[5], note[6], note[7], note[8] = shares.one_holder(key, wanted)
  end
  notes[#notes + 1], must_write = note, true
  if has_row then
    queues.post(key, batch.priority, false)
    is_decided[key], own_rows[key] = true, batch.priority + 0
  end
end

-- Takes every key or none. The rule for granting is that a key must have room for the mode that is
-- wanted, and nobody may be ahead in its queue.
---@param batch Batch
local function take_all(batch)
  local values, busy, owned = read_values(batch), {}, 0
  for index = batch.first, batch.last do
    local key, share, value = KEYS[index], wanted_shares[index], values[index]
    local has_room = not value and (not share or shares.look(key, share.wanted))
    local is_busy = not has_room or is_behind_own_row(key, batch)
      or not (share and shares.may_follow(key, share.wanted)) and queues.has_someone_ahead(key, batch.priority)
    local is_own = value and owner_in(value) == owner_in(batch.record)
      or share and (is_busy or share.is_join) and shares.has(key, share.wanted, share.owner, details_of(batch))
    if share and share.is_join and not is_own then
      notes[#notes + 1] = { index }
      return
    elseif is_own and not (share and share.is_join) then
      owned = owned + 1
    elseif is_busy then
      busy[#busy + 1] = index
    end
  end
  if not busy[1] then
    ensure_fences()
    return write_batch(batch, batch.first, batch.last)
  end
  for index, share in pairs(wanted_shares) do
    if owned == 0 and not share.is_join and shares.has(KEYS[index], share.wanted, share.owner, details_of(batch)) then
      owned = 1
    end
  end
  refuse(batch, busy, values, owned)
end

-- Takes the first `room` keys that the rule allows, and frees none.
---@param batch Batch
---@param room number
local function take_any(batch, room)
  local values, own = read_values(batch), owner_in(batch.record)
  for _, value in pairs(values) do
    room = room - (owner_in(value) == own and 1 or 0)
  end
  for index = batch.first, batch.last do
    local is_new = room > 0 and not values[index]
      and not queues.has_someone_ahead(KEYS[index], batch.priority)
    if is_new or owner_in(values[index]) == own then
      ensure_fences()
      write_batch(batch, index, index)
      notes[#notes + 1], room = { index }, room - (is_new and 1 or 0)
    end
  end
  must_write = must_write or fence == 0
end

-- Takes over keys that all bear the token of the `old` owner. A key that is free is not accepted,
-- because it may have had another holder meanwhile. Only "from" takes a fence, and only "copy" leaves
-- the old owner its shares. An exclusive key that is wanted as a share is downgraded.
---@param batch Batch
---@param take 'from'|'move'|'copy'
---@param old string
local function take_over(batch, take, old)
  local values, own, downgraded = read_values(batch), owner_in(batch.record), {}
  for index = batch.first, batch.last do
    local key, share, owner = KEYS[index], wanted_shares[index], owner_in(values[index])
    local list, can_take = share and shares.read(key), owner == old or owner == own
    if list then
      can_take = list.mode == 'shared' and (shares.find(list, old) or shares.find(list, share.owner))
    elseif share then
      can_take, downgraded[#downgraded + 1] = owner_in(call('MGET', key)[1] or nil) == old, key
    end
    if not can_take then
      notes[#notes + 1], must_write = { index }, true
      return
    end
  end
  for _, key in ipairs(downgraded) do
    -- The key must not be deleted unless the share can be written. PEXPIRE lets a full server do that.
    call('PEXPIRE', key, batch.ttl)
    if not find(redis.pcall('ZADD', key, '0', '').err, 'WRONGTYPE') then
      call('ZADD', key, '0', '')
    end
  end
  if take == 'from' then
    ensure_fences()
  end
  for _, key in ipairs(downgraded) do
    shares.delete(key)
    is_free[key] = nil
    queues.note_freed(key)
  end
  write_batch(batch, batch.first, batch.last)
  for index, share in pairs(take == 'copy' and {} or wanted_shares) do
    if share.owner ~= old then
      shares.remove(shares.read(KEYS[index]), old)
    end
  end
end

for priority, if_refused, take, terms in ARGV[#ARGV]:gmatch('(%S+) (%S+) (%S+) ?([^\n]*)') do
  local batch = {
    first = first, last = first + ARGV[at] - 1, record = ARGV[at + 1], ttl = ARGV[at + 2],
    priority = priority, if_refused = if_refused, share_count = 0,
  }
  local operand = nil
  if take ~= 'all' then
    operand, terms = terms:match('(%S+)(.*)')
  end
  wanted_shares = next(wanted_shares) and {} or wanted_shares
  if terms ~= '' then
    shares = shares or open_shares()
    for position, wanted, owner, kind in terms:gmatch('(%S+) (%S+) (%S+) (%S+)') do
      wanted_shares[first + position] = {
        wanted = shares.wanted(wanted), owner = owner, is_join = kind ~= 'new', is_written = kind ~= 'join',
      }
      batch.share_count = batch.share_count + 1
    end
  end
  if take == 'all' then
    take_all(batch)
  elseif take == 'any' then
    take_any(batch, operand + 0)
  else
    take_over(batch, take, operand)
  end
  first, at = batch.last + 1, at + 3
end
if shares then
  shares.save()
end

-- 5. Post the rows of the waiters behind attempts that have failed, and wake whoever is next.

for index = last_released + 1, next(rows_unless) and last_row or 0 do
  if rows_unless[index] and not is_decided[KEYS[index]] then
    queues.post(KEYS[index], rows_unless[index], true)
    row_notes_end = row_notes_end + 1
    table.insert(notes, row_notes_end, { index })
  end
end
queues.save(must_write, is_free)
notes[1], notes[2], notes[3] = lowest, fence, clock
return notes
