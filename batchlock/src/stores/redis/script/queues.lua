-- The queues of waiters. This file is put in front of each script that uses them, and defines
-- read_queues and open_queues.
--
-- All the queues of one slot are in one hash. Each field is a lock key. Its value has a row for each
-- waiting locker, in order: "<priority> <locker> +<expiry in µs>\n". A locker's heartbeat is the
-- field "\255<locker>". A row counts while it is new, or while its locker has a heartbeat.
--
-- A locker's bid for a key is the field "\255<locker> <key>": "<priority> <ttl> <record> <expiry>\n".
--
-- A queue may have a thousand rows, so it is never parsed whole. It is searched, cut and joined.

---@alias Queue { key: string, text: string, stored: string, is_freed: boolean, parsed: string|false,
---  last: integer?, priority: string?, locker: string? } The last three describe the head of `parsed`.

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
    local found = redis.call('HMGET', hash, unpack(keys, from, count - from < 1000 and count or from + 999))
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
  local ROW_TTL, HEARTBEAT_TTL, BID_TTL = 9500000, 1300000, 10000
  local call, find, match, sub = redis.call, string.find, string.match, string.sub
  local row_end = nil

  ---@param field string|false a heartbeat or a bid
  ---@return boolean
  local function is_unexpired(field)
    return (field and tonumber(match(field, ' (%d+)\n$', -18)) or 0) > now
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
    if queue.parsed ~= queue.text then
      local at, last, priority, locker = first_alive(queue.text, 1)
      if at > 1 then
        queue.text = sub(queue.text, at)
      end
      queue.parsed, queue.last = queue.text, last and last - at + 1
      queue.priority, queue.locker = priority, locker
    end
    return queue.last, queue.priority, queue.locker
  end

  -- Whether a row goes before a row of the caller's that has the priority `mine`.
  ---@param priority string?
  ---@param locker string?
  ---@param mine number
  ---@return boolean
  local function is_ahead(priority, locker, mine)
    local lead = priority and mine - priority or -1
    return lead > 0 or lead == 0 and locker < me
  end

  -- Finds the caller's row. Returns where it starts and ends, its priority, and its expiry.
  ---@param text string
  ---@return integer?, integer?, string?, string?
  local function own_row(text)
    local space, before_expiry = find(text, ' ' .. me .. ' +', 1, true)
    if space then
      -- Nearly every priority has 16 digits, which saves a search backwards.
      local priority = space == 17 and match(text, '^%d+') or space > 17 and match(text, '^\n(%d+)', space - 17)
      if not priority or #priority ~= 16 then
        priority = match(sub(text, math.max(space - 20, 1), space - 1), '[^\n]*$')
      end
      local expiry, after = match(text, '^(%d*)\n?()', before_expiry + 1)
      return space - #priority, after - 1, priority, expiry
    end
  end

  -- Finds where a row of the caller's belongs, by binary search.
  ---@param text string
  ---@param mine number
  ---@return integer
  local function place(text, mine)
    local low, high = 1, #text + 1
    while low < high do
      local at = (find(text, '\n', (low + high) / 2, true) or high) + 1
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
    local queue = by_key[key]
    if not queue and (texts[key] or needed) then
      local text = texts[key] or ''
      queue = {
        key = key, text = text, stored = text, is_freed = false,
        parsed = false, last = false, priority = false, locker = false,
      }
      by_key[key], opened[#opened + 1] = queue, queue
    end
    return queue
  end

  -- Without channel rights this returns an error, and the waiter polls instead.
  ---@param locker string
  ---@param message string
  ---@return integer|table
  local function publish(locker, message)
    return redis.pcall('PUBLISH', match(hash, '^[^\255]*') .. 'wake:' .. locker, message)
  end

  -- Whether another locker is ahead of the caller's `priority`, or with none given, of the caller's
  -- row. The caller's own row never counts against it, because it has already ordered its own
  -- waiters.
  ---@param key string
  ---@param priority string?
  ---@return boolean
  local function has_someone_ahead(key, priority)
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
    return is_ahead(theirs, locker, priority + 0)
  end

  -- The other lockers' live rows, in order. Each is a priority, and the locker's heartbeat or
  -- false.
  ---@param key string
  ---@return table[]
  local function others(key)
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
  local function post(key, priority, fresh)
    row_end = row_end or ' ' .. me .. ' +' .. print_micros(now + ROW_TTL) .. '\n'
    local row, stored = priority .. row_end, texts[key] or ''
    -- This is a shortcut. One locker may post tens of thousands of rows again, each alone in its
    -- queue. A row's last 17 bytes are its expiry and a newline.
    if fresh and not by_key[key] and #stored == #row and sub(stored, 1, -18) == sub(row, 1, -18) then
      texts[key] = row
      call('HSET', hash, key, row)
      return
    end
    local queue = open(key, true)
    local text = queue.text
    local first, last, old_priority, expiry = own_row(text)
    if old_priority == priority and not fresh and (tonumber(expiry) or 0) > now then
      return
    elseif old_priority ~= priority then
      text = first and sub(text, 1, first - 1) .. sub(text, last + 1) or text
      first = place(text, priority + 0)
      last = first - 1
    end
    queue.text = sub(text, 1, first - 1) .. row .. sub(text, last + 1)
  end

  -- Removes the caller's row, unless the row's priority is later than `priority`.
  ---@param key string
  ---@param priority string
  local function withdraw(key, priority)
    local queue = open(key)
    local first, last, old_priority = own_row(queue and queue.text or '')
    if first and (old_priority == priority or (tonumber(old_priority) or 0) <= priority + 0) then
      queue.text = sub(queue.text, 1, first - 1) .. sub(queue.text, last + 1)
    end
  end

  ---@param key string
  local function note_freed(key)
    if open(key) then
      by_key[key].is_freed = true
    end
  end

  -- Gives a free key to the bid of the locker that heads its queue, if that bid is open and the locker
  -- is listening. `grant` writes the key, and returns the fence. This returns the key's new record.
  ---@param key string
  ---@param grant fun(record: string, ttl: string): string
  ---@return string?
  local function accept_bid(key, grant)
    local queue = by_key[key]
    local last, priority, locker = head(queue)
    local field = '\255' .. locker .. ' ' .. key
    local bid = call('HMGET', hash, field)[1]
    local for_priority, ttl, at, owner = match(bid or '', '^(%S+) (%d+) ()%S+ (%S+) ')
    if for_priority ~= priority or not is_unexpired(bid) then
      return nil
    end
    call('HDEL', hash, field)
    local record = sub(bid, at, -19)
    -- A process that has died has no connection, and must not be given a whole lease.
    local listeners = publish(locker, owner .. ':' .. grant(record, ttl) .. ' ' .. key)
    if type(listeners) ~= 'number' or listeners == 0 then
      call('DEL', key)
      return nil
    end
    queue.text = sub(queue.text, last + 1)
    return record
  end

  ---@param key string
  ---@param batch { priority: string, ttl: string, record: string }
  local function place_bid(key, batch)
    local expiry = print_micros(now + BID_TTL)
    local bid = batch.priority .. ' ' .. batch.ttl .. ' ' .. batch.record .. ' ' .. expiry .. '\n'
    call('HSET', hash, '\255' .. me .. ' ' .. key, bid)
  end

  -- Sets the caller's heartbeat. Returns whether the previous one was still alive.
  ---@param process string
  ---@return boolean
  local function set_heartbeat(process)
    local was_alive = is_unexpired(call('HMGET', hash, '\255' .. me)[1])
    call('HSET', hash, '\255' .. me, process .. ' ' .. print_micros(now + HEARTBEAT_TTL) .. '\n')
    return was_alive
  end

  local function remove_heartbeat()
    call('HDEL', hash, '\255' .. me)
  end

  -- Clears out a few dead fields, because a busy hash never expires.
  local function sweep()
    local sample = call('HRANDFIELD', hash, '8', 'WITHVALUES')
    for index = 1, #sample, 2 do
      local field, text = sample[index], sample[index + 1]
      if sub(field, 1, 1) == '\255' and not is_unexpired(text)
        or sub(field, 1, 1) ~= '\255' and first_alive(text, 1) > #text then
        call('HDEL', hash, field)
      end
    end
  end

  -- A key that is free or has shares is no string, unless it has the shares of format 2.
  ---@param value string|false
  ---@return boolean
  local function may_have_room(value)
    return not value or sub(value, 1, 12) == 'batchlock/2 '
  end

  -- Writes the queues that have changed. It wakes each head that is new or whose key was freed, unless
  -- the key is held exclusively. If a key has shares, only the head knows whether it has room.
  ---@param must_write boolean write something even if no queue changed
  ---@param is_free table<string, boolean> which keys are known to be free, or else held exclusively
  local function save(must_write, is_free)
    for index = 1, #opened do
      local queue = opened[index]
      local key, _, priority, locker = queue.key, head(queue)
      if queue.text ~= queue.stored then
        must_write = true
        if priority then
          call('HSET', hash, key, queue.text)
        else
          call('HDEL', hash, key)
        end
      end
      if priority and is_free[key] ~= false
        and (queue.is_freed or find(queue.stored, priority .. ' ' .. locker .. ' ', 1, true) ~= 1)
        and (is_free[key] or may_have_room(call('MGET', key)[1])) then
        publish(locker, priority .. ' ' .. key)
      end
    end
    -- About one write in 17 also sweeps.
    if must_write and call('PEXPIRE', hash, '1300') == 1 and now % 17 < 1 then
      sweep()
    end
  end

  return {
    has_someone_ahead = has_someone_ahead, others = others, post = post, withdraw = withdraw,
    note_freed = note_freed, accept_bid = accept_bid, place_bid = place_bid,
    set_heartbeat = set_heartbeat, remove_heartbeat = remove_heartbeat, sweep = sweep, save = save,
  }
end

