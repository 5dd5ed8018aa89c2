-- The operations that involve no lease of the caller.
--
-- KEYS   each operation's keys in turn; then, if they are declared, the queues and the fence counter
-- ARGV   the locker's id, and the number of keys in all the operations; then for each operation
--          "inspect"  and a key count
--          "queue"
--          "evict"    and whom to evict: "owners" and the owners, each followed by a space; or
--                     "value" and a foreign string; or "other" and "", for a key of another type
--          "mark"     the value, and a TTL in ms
-- Reply  a list of notes, each of which starts with a position in KEYS
--          inspect  { position, ttl, value } for each key that exists
--          queue    { position, the time in µs, { { priority, heartbeat }, ... } }
--          evict    { position } if the key did not have that holder
--          mark     { position, 0, 0, 0, usage, ttl, value } if the key was not free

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
local function read_key(key)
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
  local list, was_held = shares.read(key), false
  if list then
    for owner in (kind == 'owners' and text or ''):gmatch('%S+') do
      was_held = shares.remove(list, owner) or was_held
    end
    shares.save()
    return was_held
  end
  local found = read_key(key)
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
      local found = read_key(KEYS[index])
      notes[#notes + 1] = found and { index, found[1], found[2] } or nil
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
      notes[#notes + 1] = { first, 0, 0, 0, shares.one_holder(key) }
    end
    first, at = first + 1, at + 3
  end
end

if queues then
  queues.save(false, {})
end
return notes
