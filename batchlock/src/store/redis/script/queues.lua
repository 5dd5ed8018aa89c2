-- The queues, as lock.lua and admin.lua use them. This file is put in front of each of those, and
-- gives them one name: open_queues.
--
-- All the queues of one slot share a hash. A field is a lock key, and its value has a row for each
-- waiting locker, best first: "<rank> <locker> <expiry in µs>\n".

---@alias Row { rank: string, locker: string, expiry: string }
---@alias Queue { [integer]: Row, key: string, settled: Row?, changed: boolean? }

-- Reads the queues of KEYS[1..key_count] from `hash`. Nothing is written until `save`.
---@param hash string
---@param key_count integer
---@param now integer the server's time in µs
local function open_queues(hash, key_count, now)
  local ROW_TTL_MS = 1200
  -- `unpack` fails at 8,000 values.
  local CHUNK = 1000
  local call = redis.call

  ---@type table<string, Queue>, Queue[]
  local by_key, opened = {}, {}

  ---@param key string
  ---@param text string
  ---@return Queue
  local function parse(key, text)
    local queue = { key = key }
    for rank, locker, expiry in text:gmatch('(%S+) (%S+) (%S+)\n') do
      local row = { rank = rank, locker = locker, expiry = expiry }
      -- The head that needs no wake-up, unless the key is freed.
      queue.settled = queue.settled or row
      if tonumber(expiry) > now then
        queue[#queue + 1] = row
      else
        queue.changed = true
      end
    end
    by_key[key], opened[#opened + 1] = queue, queue
    return queue
  end

  for from = 1, key_count, CHUNK do
    local texts = call('HMGET', hash, unpack(KEYS, from, math.min(from + CHUNK - 1, key_count)))
    for offset = 1, #texts do
      local key = KEYS[from + offset - 1]
      if texts[offset] and not by_key[key] then
        parse(key, texts[offset])
      end
    end
  end

  ---@param row Row
  ---@param locker string
  ---@param rank string
  ---@return boolean
  local function is_ahead(row, locker, rank)
    local theirs, mine = tonumber(row.rank), tonumber(rank)
    return theirs < mine or theirs == mine and row.locker < locker
  end

  local queues = {}

  -- The locker's own row does not count: it has already put its own waiters in order.
  ---@param key string
  ---@param locker string
  ---@param rank string
  ---@return boolean?
  function queues.has_someone_ahead(key, locker, rank)
    local queue = by_key[key]
    local row = queue and queue[1]
    if row and row.locker == locker then
      row = queue[2]
    end
    return row and is_ahead(row, locker, rank)
  end

  ---@param key string
  ---@param locker string
  ---@param rank string a number, or "none" to withdraw the row
  function queues.set_row(key, locker, rank)
    local queue = by_key[key] or parse(key, '')
    for index = #queue, 1, -1 do
      if queue[index].locker == locker then
        table.remove(queue, index)
      end
    end
    if rank ~= 'none' then
      local index = 1
      while queue[index] and is_ahead(queue[index], locker, rank) do
        index = index + 1
      end
      local expiry = string.format('%d', now + ROW_TTL_MS * 1000)
      table.insert(queue, index, { rank = rank, locker = locker, expiry = expiry })
    end
    queue.changed = true
  end

  ---@param key string
  function queues.note_freed(key)
    if by_key[key] then
      by_key[key].settled = nil
    end
  end

  -- Writes the queues that changed, and wakes the head of each free key that is newly its turn.
  ---@param must_write boolean write something even if no queue changed
  function queues.save(must_write)
    for _, queue in ipairs(opened) do
      local head, settled = queue[1], queue.settled
      if queue.changed and head then
        local rows = {}
        for index, row in ipairs(queue) do
          rows[index] = row.rank .. ' ' .. row.locker .. ' ' .. row.expiry .. '\n'
        end
        call('HSET', hash, queue.key, table.concat(rows))
      elseif queue.changed then
        call('HDEL', hash, queue.key)
      end
      must_write = must_write or queue.changed
      local is_same = head and settled and settled.rank == head.rank
        and settled.locker == head.locker
      if head and not is_same and call('EXISTS', queue.key) == 0 then
        -- Without channel rights this fails, and the waiter polls instead.
        local prefix = hash:match('^[^\255]*')
        redis.pcall('PUBLISH', prefix .. 'wake:' .. head.locker, head.rank .. ' ' .. queue.key)
      end
    end

    if must_write and call('PEXPIRE', hash, string.format('%d', ROW_TTL_MS)) == 1 then
      -- A busy hash never expires, so each write also clears out a few queues whose lockers died.
      local sample = call('HRANDFIELD', hash, '2', 'WITHVALUES')
      for index = 1, #sample, 2 do
        local is_dead = true
        for expiry in sample[index + 1]:gmatch('(%S+)\n') do
          is_dead = is_dead and tonumber(expiry) <= now
        end
        if is_dead then
          call('HDEL', hash, sample[index])
        end
      end
    end
  end

  return queues
end

