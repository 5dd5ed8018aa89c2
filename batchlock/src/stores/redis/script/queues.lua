-- The queues. This file is put in front of each script that uses them, and gives it two names:
-- read_queues and open_queues.
--
-- All the queues of one slot share a hash. A field is a lock key, and its value has a row for each
-- waiting locker, best first: "<rank> <locker> +<expiry in µs>\n". A locker's heartbeat is the
-- field "\255<locker>".
--
-- A queue may have a thousand rows, so it is never parsed whole: it is searched, cut and joined.

---@alias Queue { key: string, text: string, stored: string, settled: string? }

-- The text of each queue that keys[1..count] have, or nil if none has one.
---@param hash string
---@param keys string[]
---@param count integer
---@return table<string, string>?
local function read_queues(hash, keys, count)
  local texts = nil
  -- `unpack` fails at 8,000 values.
  for from = 1, count, 1000 do
    local found = redis.call('HMGET', hash, unpack(keys, from, math.min(from + 999, count)))
    for offset = 1, #found do
      if found[offset] then
        texts = texts or {}
        texts[keys[from + offset - 1]] = found[offset]
      end
    end
  end
  return texts
end

-- Works on the `texts` that were read from `hash`. No queue is written until `save`.
---@param hash string
---@param texts table<string, string>
---@param now integer the server's time in µs
---@param me string the caller's id
local function open_queues(hash, texts, now, me)
  local ROW_TTL, HEARTBEAT_TTL, HASH_TTL_MS = 9500000, 1300000, '1300'
  -- A row's "+", its 16 digits, and its newline.
  local EXPIRY_SIZE = 18
  local call, find, match, sub = redis.call, string.find, string.match, string.sub
  local row_end = string.format(' %s +%.0f\n', me, now + ROW_TTL)

  ---@param heartbeat string|false
  ---@return boolean
  local function is_beating(heartbeat)
    return (heartbeat and tonumber(match(heartbeat, ' (%d+)\n$')) or 0) > now
  end

  -- The first live row at or after `at`: where it starts and ends, its rank, and its locker.
  ---@param text string
  ---@param at integer
  ---@return integer, integer?, string?, string?
  local function first_alive(text, at)
    local last = find(text, '\n', at, true)
    while last do
      local rank, locker, expiry = match(text, '^(%-?%d+) (%S+) %+(%d+)\n', at)
      local left = rank and expiry - now or 0
      if left > 0 and (left > ROW_TTL - HEARTBEAT_TTL or locker == me
        or is_beating(call('HMGET', hash, '\255' .. locker)[1])) then
        return at, last, rank, locker
      end
      at, last = last + 1, find(text, '\n', last + 1, true)
    end
    return #text + 1
  end

  -- Drops the dead rows in front, and returns where the head ends, its rank, and its locker.
  ---@param queue Queue
  ---@return integer?, string?, string?
  local function head(queue)
    local at, last, rank, locker = first_alive(queue.text, 1)
    if at > 1 then
      queue.text = sub(queue.text, at)
    end
    return last and last - at + 1, rank, locker
  end

  -- Whether a row goes before one of the caller's.
  ---@param rank string?
  ---@param locker string?
  ---@param mine string
  ---@return boolean
  local function is_ahead(rank, locker, mine)
    return rank ~= nil and (rank + 0 < mine + 0 or rank + 0 == mine + 0 and locker < me)
  end

  -- The caller's row: where it starts and ends, its rank, and its expiry.
  ---@param text string
  ---@return integer?, integer?, string?, number?
  local function own_row(text)
    local space, before_expiry = find(text, ' ' .. me .. ' +', 1, true)
    if space then
      local rank = match(sub(text, math.max(space - 20, 1), space - 1), '[^\n]*$')
      local expiry, after = match(text, '^(%d*)\n?()', before_expiry + 1)
      return space - #rank, after - 1, rank, tonumber(expiry) or 0
    end
  end

  -- Where a row of the caller's belongs, by binary search.
  ---@param text string
  ---@param mine string
  ---@return integer
  local function place(text, mine)
    local low, high = 1, #text + 1
    while low < high do
      local at = (find(text, '\n', math.floor((low + high) / 2), true) or high) + 1
      at = at < high and at or low
      local rank, locker, after = match(text, '^(%-?%d+) (%S+) %S+\n()', at)
      if is_ahead(rank, locker, mine) then
        low = after
      else
        high = at
      end
    end
    return low
  end

  ---@type table<string, Queue>, Queue[]
  local by_key, opened = {}, {}

  -- A key with no queue gets one only if it is `needed`.
  ---@param key string
  ---@param needed boolean?
  ---@return Queue?
  local function open(key, needed)
    if not by_key[key] and (texts[key] or needed) then
      local text = texts[key] or ''
      -- `settled` is the head that needs no wake-up, unless the key or a row of it is freed.
      by_key[key] = { key = key, text = text, stored = text, settled = match(text, '^%S+ %S+') }
      opened[#opened + 1] = by_key[key]
    end
    return by_key[key]
  end

  local queues = {}

  -- Whether another locker is ahead of the caller's `rank`, or with none given, of its row. The
  -- caller's own row never counts against it: it has already put its own waiters in order.
  ---@param key string
  ---@param rank string?
  ---@return boolean
  function queues.has_someone_ahead(key, rank)
    local queue = open(key)
    if not queue then
      return false
    end
    local last, theirs, locker = head(queue)
    if not rank then
      return last ~= nil and locker ~= me
    elseif locker == me then
      theirs, locker = select(3, first_alive(queue.text, last + 1))
    end
    return is_ahead(theirs, locker, rank)
  end

  -- The other lockers' live rows, best first. Each is a rank, and the locker's heartbeat or false.
  ---@param key string
  ---@return table[]
  function queues.others(key)
    local rows, text = {}, texts[key] or ''
    local _, last, rank, locker = first_alive(text, 1)
    while last do
      rows[#rows + 1] = locker ~= me and { rank, call('HMGET', hash, '\255' .. locker)[1] } or nil
      _, last, rank, locker = first_alive(text, last + 1)
    end
    return rows
  end

  -- Sets the caller's row. Unless it must be `fresh`, one that is right already is left alone.
  ---@param key string
  ---@param rank string
  ---@param fresh boolean
  function queues.post(key, rank, fresh)
    local row, stored = rank .. row_end, texts[key] or ''
    -- One locker may post tens of thousands of rows again, each alone in its queue.
    if fresh and not by_key[key] and #stored == #row
      and sub(stored, 1, -EXPIRY_SIZE) == sub(row, 1, -EXPIRY_SIZE) then
      texts[key] = row
      call('HSET', hash, key, row)
      return
    end
    local queue = open(key, true)
    local text = queue.text
    local first, last, old_rank, expiry = own_row(text)
    if old_rank == rank and expiry > now and not fresh then
      return
    elseif old_rank ~= rank then
      text = first and sub(text, 1, first - 1) .. sub(text, last + 1) or text
      first = place(text, rank)
      last = first - 1
    end
    queue.text = sub(text, 1, first - 1) .. row .. sub(text, last + 1)
  end

  -- Removes the caller's row, unless it is a later one than `rank`.
  ---@param key string
  ---@param rank string
  function queues.withdraw(key, rank)
    local queue = open(key)
    local first, last, old_rank = own_row(queue and queue.text or '')
    if first and (tonumber(old_rank) or 0) <= rank + 0 then
      queue.text = sub(queue.text, 1, first - 1) .. sub(queue.text, last + 1)
    end
  end

  ---@param key string
  function queues.note_freed(key)
    if open(key) then
      by_key[key].settled = nil
    end
  end

  -- Sets the caller's heartbeat, and returns whether its last one was still good.
  ---@param process string
  ---@return boolean
  function queues.beat(process)
    local was_beating = is_beating(call('HMGET', hash, '\255' .. me)[1])
    call('HSET', hash, '\255' .. me, string.format('%s %.0f\n', process, now + HEARTBEAT_TTL))
    return was_beating
  end

  function queues.stop_beating()
    call('HDEL', hash, '\255' .. me)
  end

  -- Writes the queues that changed, and wakes each head whose turn it may newly be. Only the head
  -- knows whether a key that has rows has room for it.
  ---@param must_write boolean write something even if no queue changed
  ---@param shares table
  function queues.save(must_write, shares)
    for _, queue in ipairs(opened) do
      local _, rank, locker = head(queue)
      if queue.text ~= queue.stored then
        must_write = true
        if rank then
          call('HSET', hash, queue.key, queue.text)
        else
          call('HDEL', hash, queue.key)
        end
      end
      if rank and rank .. ' ' .. locker ~= queue.settled
        and (call('EXISTS', queue.key) == 0 or shares.read(queue.key)) then
        -- Without channel rights this fails, and the waiter polls instead.
        local channel = match(hash, '^[^\255]*') .. 'wake:' .. locker
        redis.pcall('PUBLISH', channel, rank .. ' ' .. queue.key)
      end
    end

    if must_write and call('PEXPIRE', hash, HASH_TTL_MS) == 1 then
      -- A busy hash never expires, so each write also clears out a few fields whose lockers died.
      local sample = call('HRANDFIELD', hash, '2', 'WITHVALUES')
      for index = 1, #sample, 2 do
        local field, text = sample[index], sample[index + 1]
        if sub(field, 1, 1) == '\255' and not is_beating(text)
          or sub(field, 1, 1) ~= '\255' and first_alive(text, 1) > #text then
          call('HDEL', hash, field)
        end
      end
    end
  end

  return queues
end

