-- Puts back the keys of leases that this primary may have forgotten. It runs only in a grace.
--
-- KEYS   each lease's keys in turn; then the ledger and the fence counter
-- ARGV   the incarnation, the lowest fence that it can have given out, and the ledger's TTL in ms;
--        then for each lease: a key count, its record, and "<mode>::<weight> <TTL in ms> <fence>"
-- Reply  how many keys were put back
--
-- A key that is free is restored, and so is a share of a key that is held in the same mode,
-- whatever a permit's limit. Other holders give way only if they were granted earlier than this
-- lease: they then came back from a snapshot or a lagging replica. A foreign value never does.
-- Nothing is restored once a grant has moved the counter, because that grant ignored the grace.
-- A lease gets one chance at each key, or a renewal that runs late would undo a release.
--
-- The ledger is a hash. It has the counter as it was found, which is at least the fence of every
-- record that was found with it. It also has the counter as restoring left it, and a field
-- "<owner> <key>" for each key that a lease has tried to restore, with that lease's fence.

local call, format, KEYS, ARGV = redis.call, string.format, KEYS, ARGV
local ledger, counter_key = KEYS[#KEYS - 1], KEYS[#KEYS]
local time = call('TIME')
local clock = time[1] * 1000000 + time[2]
local counter = tonumber(call('MGET', counter_key)[1]) or 0

-- A full server allows this as a script's first write, and then allows the others too.
call('PEXPIRE', ledger, ARGV[3])
local incarnation, found, left = unpack(call('HMGET', ledger, 'incarnation', 'found', 'left'))
if incarnation ~= ARGV[1] then
  local has_granted = ARGV[2] + 0 <= counter and counter <= clock
  found = format('%.0f', counter)
  left = has_granted and '-1' or found
  call('DEL', ledger)
  call('HSET', ledger, 'incarnation', ARGV[1], 'found', found, 'left', left)
  call('PEXPIRE', ledger, ARGV[3])
end
if left + 0 ~= counter then
  return 0
end

local shares = open_shares()

-- Whether each of the `owners` was granted `key` before `fence`.
---@param key string
---@param owners string[]
---@param fence number
---@return boolean
local function are_earlier(key, owners, fence)
  for _, owner in ipairs(owners) do
    if (call('HMGET', ledger, owner .. ' ' .. key)[1] or found) + 0 >= fence then
      return false
    end
  end
  return true
end

-- Whether the lease lacks the key and may have it. Earlier holders in its way are removed.
--
-- If the lease still has the key, the key is made to last for at least `ttl`. A record from a snapshot
-- may have only a moment left, and would expire before the call that follows this one.
---@param key string
---@param owner string
---@param mode string
---@param ttl string
---@param fence number
---@return boolean
local function extend_or_make_room(key, owner, mode, ttl, fence)
  if call('EXISTS', key) == 0 then
    return true
  end
  local value = call('MGET', key)[1] or ''
  local list, sole_owner = shares.read(key, mode == 'exclusive'), value:match('^batchlock/1 (%S+) ')
  if sole_owner == owner then
    call('PEXPIRE', key, format('%.0f', math.max(call('PTTL', key), ttl + 0)))
    return false
  elseif shares.extend(list, owner, ttl) then
    return false
  elseif list and list.mode == mode then
    return true
  end
  local others = list and shares.owners(list, -1) or { sole_owner }
  for other in (value:find('^batchlock/2 ') and value or ''):gmatch('\n(%S+) ') do
    others[#others + 1] = other
  end
  if not others[1] or not are_earlier(key, others, fence) then
    return false
  end
  shares.delete(key)
  return true
end

local first, restored = 1, 0
for at = 4, #ARGV, 3 do
  local record, last = ARGV[at + 1], first + ARGV[at] - 1
  local owner, details = record:match('^%S+ (%S+) (.*)')
  local wanted, ttl, fence = ARGV[at + 2]:match('(%S+) (%S+) (%S+)')
  local mode = shares.wanted(wanted).mode
  for index = first, last do
    local key = KEYS[index]
    local is_first_try = call('HSET', ledger, owner .. ' ' .. key, fence) == 1
    if is_first_try and extend_or_make_room(key, owner, mode, ttl, fence + 0) then
      restored = restored + 1
      if mode == 'exclusive' then
        call('SET', key, record, 'PX', ttl)
      else
        shares.add(key, shares.wanted(wanted), owner, details, ttl, clock)
      end
    end
  end
  first, counter = last + 1, math.max(counter, fence + 0)
end
-- The next holder's fence must be higher, even if this server's clock is behind.
call('SET', counter_key, format('%.0f', counter))
call('HSET', ledger, 'left', format('%.0f', counter))
return restored
