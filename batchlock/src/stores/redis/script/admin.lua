-- The operations that have no lease.
--
-- KEYS   each operation's keys in turn; then, if declared, the queues and the fence counter
-- ARGV   the locker's id, and how many keys the operations have; then for each
--          "inspect"  and a key count
--          "queue"
--          "evict"    whether its key should be a string, and a value of the holder that it should
--                     have. If that has rows, those of its owners are removed instead
--          "mark"     the value, and a TTL in ms
-- Reply  notes: { position, { ttl, value } } for each key that an inspection found,
--        { position, the time in µs, { { rank, heartbeat }, ... } } for a queue, { position } for an
--        eviction that missed, and { position, { ttl, value }, 0, 0, usage } for a refused mark

local call, KEYS, ARGV = redis.call, KEYS, ARGV

local last_key = tonumber(ARGV[2])
local queues_key, queues, now = KEYS[last_key + 1], nil, nil
if queues_key then
  local time, texts = call('TIME'), read_queues(queues_key, KEYS, last_key) or {}
  now = time[1] * 1000000 + time[2]
  queues = open_queues(queues_key, texts, now, ARGV[1])
end

-- { ttl, value } for a key that exists, where the value is false unless the key is a string.
---@param key string
---@return table|false
local function occupant(key)
  local ttl = call('PTTL', key)
  return ttl ~= -2 and { ttl, call('MGET', key)[1] }
end

local shares = open_shares()

-- Removes the holders that `kind` and `text` name, and returns whether any of them held the key.
---@param key string
---@param kind 'owners'|'value'|'other'
---@param text string
---@return boolean
local function evict(key, kind, text)
  local share, was_held = shares.read(key), false
  if share then
    for owner in (kind == 'owners' and text or ''):gmatch('%S+') do
      was_held = shares.remove(share, owner) or was_held
    end
    shares.save()
    return was_held
  end
  local found = occupant(key)
  local value = found and found[2]
  if kind == 'owners' then
    was_held = value and value:match('^batchlock/1 ([^ ]* )') == text
  else
    was_held = found and value == (kind == 'value' and text)
  end
  return was_held and call('DEL', key) == 1
end

local notes, at, first = {}, 3, 1
while first <= last_key do
  local name, key = ARGV[at], KEYS[first]
  if name == 'inspect' then
    local last = first + ARGV[at + 1] - 1
    for index = first, last do
      local found = occupant(KEYS[index])
      notes[#notes + 1] = found and { index, found } or nil
    end
    first, at = last + 1, at + 2
  elseif name == 'queue' then
    notes[#notes + 1] = { first, now, queues.others(key) }
    first, at = first + 1, at + 1
  elseif name == 'evict' then
    if not evict(key, ARGV[at + 1], ARGV[at + 2]) then
      notes[#notes + 1] = { first }
    elseif queues then
      queues.note_freed(key)
    end
    first, at = first + 1, at + 3
  else
    if not call('SET', key, ARGV[at + 1], 'NX', 'PX', ARGV[at + 2]) then
      local found, usage = shares.one_occupant(key)
      notes[#notes + 1] = { first, found, 0, 0, usage }
    end
    first, at = first + 1, at + 3
  end
end

if queues then
  queues.save(false, shares)
end
return notes
