-- The queues of waiters. This file is put in front of each script that uses them, and defines
-- read_queues and open_queues.
--
-- All the queues of one slot are in one hash. Each field is a lock key. Its value has a row for each
-- waiting locker, in order: "<priority> <locker> +<expiry in µs>\n". A locker's heartbeat is the
-- field "\255<locker>". A row counts while it is new, or while its locker has a heartbeat.
--
-- A queue may have a thousand rows, so it is never parsed whole. It is searched, cut and joined.

---@alias Queue { key: string, text: string, stored: string, settled: string? }

-- Reads the queues of keys[1..count]. Returns each queue's text by its key, or nil if there are
-- none.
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
  -- The bytes at the end of a row: its "+", 16 digits, and a newline.
  local EXPIRY_SIZE = 18
  local call, find, match, sub = redis.call, string.find, string.match, string.sub
  local row_end = string.format(' %s +%.0f\n', me, now + ROW_TTL)

  ---@param heartbeat string|false
  ---@return boolean
  local function is_unexpired(heartbeat)
    return (heartbeat and tonumber(match(heartbeat, ' (%d+)\n$')) or 0) > now
  end

  -- Finds the first live row at or after `at`. Returns where it starts and ends, its priority, and
  -- its locker.
  ---@param text string
  ---@param at integer
  ---@return integer, integer?, string?, string?
  local function first_alive(text, at)
    local last = find(text, '\n', at, true)
    while last do
      local priority, locker, expiry = match(text, '^(%-?%d+) (%S+) %+(%d+)\n', at)
      local left = priority and expiry - now or 0
      if left > 0 and (left > ROW_TTL - HEARTBEAT_TTL or locker == me
        or is_unexpired(call('HMGET', hash, '\255' .. locker)[1])) then
        return at, last, priority, locker
      end
      at, last = last + 1, find(text, '\n', last + 1, true)
    end
    return #text + 1
  end

  -- Drops the dead rows in front. Returns where the head ends, its priority, and its locker.
  ---@param queue Queue
  ---@return integer?, string?, string?
  local function head(queue)
    local at, last, priority, locker = first_alive(queue.text, 1)
    if at > 1 then
      queue.text = sub(queue.text, at)
    end
    return last and last - at + 1, priority, locker
  end

  -- Whether a row goes before a row of the caller's that has the priority `mine`.
  ---@param priority string?
  ---@param locker string?
  ---@param mine string
  ---@return boolean
  local function is_ahead(priority, locker, mine)
    return priority ~= nil and (priority + 0 < mine + 0 or priority + 0 == mine + 0 and locker < me)
  end

  -- Finds the caller's row. Returns where it starts and ends, its priority, and its expiry.
  ---@param text string
  ---@return integer?, integer?, string?, number?
  local function own_row(text)
    local space, before_expiry = find(text, ' ' .. me .. ' +', 1, true)
    if space then
      local priority = match(sub(text, math.max(space - 20, 1), space - 1), '[^\n]*$')
      local expiry, after = match(text, '^(%d*)\n?()', before_expiry + 1)
      return space - #priority, after - 1, priority, tonumber(expiry) or 0
    end
  end

  -- Finds where a row of the caller's belongs, by binary search.
  ---@param text string
  ---@param mine string
  ---@return integer
  local function place(text, mine)
    local low, high = 1, #text + 1
    while low < high do
      local at = (find(text, '\n', math.floor((low + high) / 2), true) or high) + 1
      at = at < high and at or low
      local priority, locker, after = match(text, '^(%-?%d+) (%S+) %S+\n()', at)
      if is_ahead(priority, locker, mine) then
        low = after
      else
        high = at
      end
    end
    return low
  end

  ---@type table<string, Queue>, Queue[]
  local by_key, opened = {}, {}

  -- Opens a key's queue. A key that has none gets an empty one only if it is `needed`.
  ---@param key string
  ---@param needed boolean?
  ---@return Queue?
  local function open(key, needed)
    if not by_key[key] and (texts[key] or needed) then
      local text = texts[key] or ''
      -- `settled` is the head as it was found. It needs no wake-up, unless the key or a share is
      -- freed.
      by_key[key] = { key = key, text = text, stored = text, settled = match(text, '^%S+ %S+') }
      opened[#opened + 1] = by_key[key]
    end
    return by_key[key]
  end

  local queues = {}

  -- Whether another locker is ahead of the caller's `priority`, or with none given, of the caller's
  -- row. The caller's own row never counts against it, because it has already ordered its own
  -- waiters.
  ---@param key string
  ---@param priority string?
  ---@return boolean
  function queues.has_someone_ahead(key, priority)
    local queue = open(key)
    if not queue then
      return false
    end
    local last, theirs, locker = head(queue)
    if not priority then
      return last ~= nil and locker ~= me
    elseif locker == me then
      theirs, locker = select(3, first_alive(queue.text, last + 1))
    end
    return is_ahead(theirs, locker, priority)
  end

  -- The other lockers' live rows, in order. Each is a priority, and the locker's heartbeat or
  -- false.
  ---@param key string
  ---@return table[]
  function queues.others(key)
    local rows, text = {}, texts[key] or ''
    local _, last, priority, locker = first_alive(text, 1)
    while last do
      rows[#rows + 1] = locker ~= me and { priority, call('HMGET', hash, '\255' .. locker)[1] } or nil
      _, last, priority, locker = first_alive(text, last + 1)
    end
    return rows
  end

  -- Sets the caller's row. A live row with the same priority is left alone, unless it must be
  -- `fresh`.
  ---@param key string
  ---@param priority string
  ---@param fresh boolean
  function queues.post(key, priority, fresh)
    local row, stored = priority .. row_end, texts[key] or ''
    -- This is a shortcut. One locker may post tens of thousands of rows again, each alone in its
    -- queue.
    if fresh and not by_key[key] and #stored == #row
      and sub(stored, 1, -EXPIRY_SIZE) == sub(row, 1, -EXPIRY_SIZE) then
      texts[key] = row
      call('HSET', hash, key, row)
      return
    end
    local queue = open(key, true)
    local text = queue.text
    local first, last, old_priority, expiry = own_row(text)
    if old_priority == priority and expiry > now and not fresh then
      return
    elseif old_priority ~= priority then
      text = first and sub(text, 1, first - 1) .. sub(text, last + 1) or text
      first = place(text, priority)
      last = first - 1
    end
    queue.text = sub(text, 1, first - 1) .. row .. sub(text, last + 1)
  end

  -- Removes the caller's row, unless the row's priority is later than `priority`.
  ---@param key string
  ---@param priority string
  function queues.withdraw(key, priority)
    local queue = open(key)
    local first, last, old_priority = own_row(queue and queue.text or '')
    if first and (tonumber(old_priority) or 0) <= priority + 0 then
      queue.text = sub(queue.text, 1, first - 1) .. sub(queue.text, last + 1)
    end
  end

  ---@param key string
  function queues.note_freed(key)
    if open(key) then
      by_key[key].settled = nil
    end
  end

  -- Sets the caller's heartbeat. Returns whether the previous one was still alive.
  ---@param process string
  ---@return boolean
  function queues.set_heartbeat(process)
    local was_alive = is_unexpired(call('HMGET', hash, '\255' .. me)[1])
    call('HSET', hash, '\255' .. me, string.format('%s %.0f\n', process, now + HEARTBEAT_TTL))
    return was_alive
  end

  function queues.remove_heartbeat()
    call('HDEL', hash, '\255' .. me)
  end

  -- Writes the queues that have changed, and wakes each head whose turn may have come. If a key has
  -- shares, only the head knows whether it has room, so the head is woken to find out.
  ---@param must_write boolean write something even if no queue changed
  ---@param shares table
  function queues.save(must_write, shares)
    for _, queue in ipairs(opened) do
      local _, priority, locker = head(queue)
      if queue.text ~= queue.stored then
        must_write = true
        if priority then
          call('HSET', hash, queue.key, queue.text)
        else
          call('HDEL', hash, queue.key)
        end
      end
      if priority and priority .. ' ' .. locker ~= queue.settled
        and (call('EXISTS', queue.key) == 0 or shares.read(queue.key)) then
        -- Without channel rights this fails, and the waiter polls instead.
        local channel = match(hash, '^[^\255]*') .. 'wake:' .. locker
        redis.pcall('PUBLISH', channel, priority .. ' ' .. queue.key)
      end
    end

    if must_write and call('PEXPIRE', hash, HASH_TTL_MS) == 1 then
      -- A busy hash never expires, so each write also clears out a few fields whose lockers died.
      local sample = call('HRANDFIELD', hash, '2', 'WITHVALUES')
      for index = 1, #sample, 2 do
        local field, text = sample[index], sample[index + 1]
        if sub(field, 1, 1) == '\255' and not is_unexpired(text)
          or sub(field, 1, 1) ~= '\255' and first_alive(text, 1) > #text then
          call('HDEL', hash, field)
        end
      end
    end
  end

  return queues
end

