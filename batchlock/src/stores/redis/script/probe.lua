-- Publishes probes to the lockers that hold keys. Each locker then works out for itself whether it is in
-- the waiter's way, so this only has to leave out the ones that cannot be.
--
-- KEYS   each operation's keys in turn
-- ARGV   the locker's id, and what comes before an id in a channel's name; then for each operation: the
--        probe, and the mode in which each key is wanted, followed by a space
-- Reply  an empty list. Each message is the probe, and then "\255<mode>\255<key>" for each key.

local MOST_OWNERS = 256
local shares = open_shares()

-- The owners that may keep a waiter from the key, each by itself.
---@param key string
---@param wanted Wanted
---@return string[]
local function owners_in_the_way(key, wanted)
  local value = redis.call('MGET', key)[1]
  local list = not value and shares.read(key, true)
  if not list then
    return { value and value:match('^batchlock/1 (%S+) ') or nil }
  elseif list.mode == wanted.mode then
    local others = wanted.limit and (redis.call('ZCARD', key) - 1) / 2 - 1
    if not others or list.total - others + wanted.weight <= wanted.limit then
      return {}
    end
  end
  return list.mode == 'rate' and {} or shares.owners(list, MOST_OWNERS)
end

local index = 0
for at = 3, #ARGV, 2 do
  local messages, last_key = {}, {}
  for mode in ARGV[at + 1]:gmatch('%S+') do
    index = index + 1
    for _, owner in ipairs(owners_in_the_way(KEYS[index], shares.wanted(mode))) do
      local locker = owner:match('^[^-]*')
      if locker ~= ARGV[1] and last_key[locker] ~= index then
        messages[locker], last_key[locker] = messages[locker] or { ARGV[at] }, index
        table.insert(messages[locker], mode .. '\255' .. KEYS[index])
      end
    end
  end
  for locker, pieces in pairs(messages) do
    -- Without channel rights this returns an error, and the deadlock stays unseen.
    redis.pcall('PUBLISH', ARGV[2] .. locker, table.concat(pieces, '\255'))
  end
end
return {}
