-- The operations that involve no lease of the caller.
--
-- KEYS   each operation's keys in turn; then, if they are declared, the queues and the fence counter
-- ARGV   the locker's id, and the number of keys in all the operations; then for each operation
--          "inspect"  and a key count
--          "queue"
--          "free"     and whom to remove: "owners" and the owners, each followed by a space; or
--                     "value" and a foreign string; or "other" and "", for a key of another type
--          "set"      the value, and a TTL in ms
-- Reply  a list of notes, each of which starts with a position in KEYS
--          inspect  { position, ttl, value } for each key that exists, or with what
--                   shares.all_holders returns
--          queue    { position, the time in µs, { { priority, heartbeat }, ... } }
--          free     { position } if the key did not have that holder
--          set      a refusal, as in lock.lua, if the key was not free

local call, KEYS, ARGV = redis.call, KEYS, ARGV

local last_key = tonumber(ARGV[2])
local queues_key, queues, now = KEYS[last_key + 1], nil, nil
if queues_key then
  local time, texts = call('TIME'), read_queues(queues_key, KEYS, last_key) or {}
  now = time[1] * 1000000 + time[2]
  queues = open_queues(queues_key, texts, now, ARGV[1])
end

local shares = open_shares()

-- Removes shares from a key that has the list of format 2, which is one string. Its first line ends with
-- the key's expiry, and each other line is "<owner> <details> <expiry>". Returns whether any was there.
---@param key string
---@param value string
---@param owners string
---@return boolean
local function remove_from_text(key, value, owners)
  local header, expiry = value:match('^(batchlock/2 %l+) (%d+)\n')
  local ttl, is_named, lines, latest, was_held = call('PTTL', key), {}, {}, 0, false
  for owner in owners:gmatch('%S+') do
    is_named[owner] = true
  end
  for line, owner, ends in (header and value or ''):gmatch('\n((%S+) [^\n]* (%d+))') do
    if is_named[owner] then
      was_held = true
    elseif ends + 0 > expiry - ttl then
      lines[#lines + 1], latest = line .. '\n', math.max(latest, ends + 0)
    end
  end
  if was_held and not lines[1] then
    call('DEL', key)
  elseif was_held then
    call('PEXPIRE', key, string.format('%.0f', latest - expiry + ttl))
    call('SET', key, string.format('%s %013.0f\n', header, latest) .. table.concat(lines), 'XX', 'KEEPTTL')
  end
  return was_held
end

-- Removes the shares of these owners, and returns whether any had one. Usually they are all that the key has,
-- and it is then deleted, because removing 100,000 one by one would block the server for seconds.
---@param key string
---@param owners string
---@return boolean
local function remove_shares(key, owners)
  local is_named, named, all = {}, {}, shares.owners(shares.read(key), -1)
  for owner in owners:gmatch('%S+') do
    is_named[owner] = true
  end
  for _, owner in ipairs(all) do
    named[#named + 1] = is_named[owner] and owner or nil
  end
  if #named == #all then
    shares.delete(key)
    return true
  end
  for _, owner in ipairs(named) do
    shares.remove(shares.read(key), owner)
  end
  return #named > 0
end

-- Removes the holders that `kind` and `text` name, and returns whether any of them held the key.
---@param key string
---@param kind 'owners'|'value'|'other'
---@param text string
---@return boolean
local function remove_holders(key, kind, text)
  local value, was_held = call('MGET', key)[1], false
  if shares.read(key, true) then
    return kind == 'owners' and remove_shares(key, text)
  elseif kind ~= 'owners' then
    was_held = value == (kind == 'value' and text)
  elseif value and value:find('^batchlock/2 ') then
    return remove_from_text(key, value, text)
  else
    was_held = value and value:match('^batchlock/1 ([^ ]* )') == text
  end
  return was_held and call('DEL', key) == 1
end

-- The note on an inspected key, if it exists. Its value is false unless it is a string or a list.
---@param index integer
---@return table?
local function inspect(index)
  local ttl = call('PTTL', KEYS[index])
  if ttl == -2 then
    return nil
  end
  local value = call('MGET', KEYS[index])[1]
  local note = not value and { index, shares.all_holders(KEYS[index]) }
  return note and note[2] and note or { index, ttl, value }
end

local notes, at, first = {}, 3, 1
while first <= last_key do
  local name, key = ARGV[at], KEYS[first]
  if name == 'inspect' then
    local last = first + ARGV[at + 1] - 1
    for index = first, last do
      notes[#notes + 1] = inspect(index)
    end
    first, at = last + 1, at + 2
  elseif name == 'queue' then
    notes[#notes + 1] = { first, now, queues.others(key) }
    first, at = first + 1, at + 1
  elseif name == 'free' then
    if not remove_holders(key, ARGV[at + 1], ARGV[at + 2]) then
      notes[#notes + 1] = { first }
    elseif queues then
      queues.note_freed(key)
    end
    first, at = first + 1, at + 3
  else
    if not call('SET', key, ARGV[at + 1], 'NX', 'PX', ARGV[at + 2]) then
      notes[#notes + 1] = { first, 0, 0, 0, shares.one_holder(key, shares.wanted('exclusive')) }
    end
    first, at = first + 1, at + 3
  end
end

shares.save()
if queues then
  queues.save(false, {})
end
return notes
