-- Sets this locker's heartbeat, and looks at the keys that it waits for.
--
-- KEYS   each operation's keys in turn; then the queues and the fence counter
-- ARGV   the locker's id, and its "<pid> <host>"; then for each operation: a key count, the modes in
--        which its first few keys are wanted, and how soon an expiry counts as near, in ms
-- Reply  { whether the previous heartbeat was alive, notes }. There is a note for each key that is
--        free, or that has a mode and a TTL: { position, whether this locker is next, TTL, the key's
--        mode, its total weight }. The TTL is -2 if the key has room. The queue is read only if the key
--        has room or its expiry is near, and otherwise this locker does not count as next.

local call, KEYS, ARGV = redis.call, KEYS, ARGV
-- `unpack` fails at 8,000 values.
local CHUNK = 1000

local hash, shares, notes, near_keys, near_notes = KEYS[#KEYS - 1], open_shares(), {}, {}, {}

---@param index integer
---@param wanted Wanted
---@param near integer
local function look_at(index, wanted, near)
  local has_room, mode, total, ttl = shares.look(KEYS[index], wanted)
  if type(ttl) == 'table' then
    ttl = has_room and -2 or shares.time_to_room(ttl, wanted)
  end
  if ttl ~= -1 then
    notes[#notes + 1] = { index, 0, ttl, mode, total }
    if has_room or ttl <= near then
      near_keys[#near_keys + 1], near_notes[#near_notes + 1] = KEYS[index], notes[#notes]
    end
  end
end

local first = 1
for at = 3, #ARGV, 3 do
  local last, last_timed = first + ARGV[at] - 1, first - 1
  for wanted in ARGV[at + 1]:gmatch('%S+') do
    last_timed = last_timed + 1
    look_at(last_timed, shares.wanted(wanted), ARGV[at + 2] + 0)
  end
  for from = last_timed + 1, last, CHUNK do
    local to = math.min(from + CHUNK - 1, last)
    if call('EXISTS', unpack(KEYS, from, to)) <= to - from then
      for index = from, to do
        if call('EXISTS', KEYS[index]) == 0 then
          look_at(index, shares.wanted('exclusive'), 0)
        end
      end
    end
  end
  first = last + 1
end
if not hash then
  return { 0, notes }
end

local time = call('TIME')
local texts = read_queues(hash, near_keys, #near_keys) or {}
local queues = open_queues(hash, texts, time[1] * 1000000 + time[2], ARGV[1])
local was_alive = queues.set_heartbeat(ARGV[2])
for index, key in ipairs(near_keys) do
  near_notes[index][2] = queues.has_someone_ahead(key) and 0 or 1
end
queues.save(true, {})
queues.sweep()
return { was_alive and 1 or 0, notes }
