-- Changes of place, and acquires that meet a holder or a line.
--
-- ARGV[6] is words: the locker's id; a rank or "none" for each change of place; and for each
-- acquire, a rank and whether to stand in line if refused.

local next_word = ARGV[6]:gmatch('%S+')
local me = next_word()

---@param place Place
---@param rank string
---@return boolean
local function is_ahead(place, rank)
  local theirs, mine = tonumber(place.rank), tonumber(rank)
  return theirs < mine or theirs == mine and place.locker < me
end

-- This locker's own place does not count: it has already put its own waiters in order.
---@param key string
---@param rank string
---@return boolean?
local function has_someone_ahead(key, rank)
  local line = lines[key]
  local place = line and line[1]
  if place and place.locker == me then
    place = line[2]
  end
  return place and is_ahead(place, rank)
end

---@param key string
---@param rank string
local function take_place(key, rank)
  local line = lines[key] or add_line(key, '')
  for index = #line, 1, -1 do
    if line[index].locker == me then
      table.remove(line, index)
    end
  end
  if rank ~= 'none' then
    local index = 1
    while line[index] and is_ahead(line[index], rank) do
      index = index + 1
    end
    local expiry = string.format('%d', now_us() + PLACE_TTL_MS * 1000)
    table.insert(line, index, { rank = rank, locker = me, expiry = expiry })
  end
  line.changed = true
end

-- The position of the first key that is someone else's or promised to someone else, and how many
-- keys an earlier copy of this same acquire took. Those count as free.
---@param first integer
---@param last integer
---@param record string
---@param rank string
---@return integer?
---@return integer
local function find_refusal(first, last, record, rank)
  local has_holders, own_stamp = count('EXISTS', first, last) > 0, record:match('^%S+ %S+ ')
  local refusal, owned = nil, 0
  for from = first, last, CHUNK do
    local to = chunk_end(from, last)
    local values = has_holders and call('MGET', unpack(KEYS, from, to)) or {}
    for index = from, to do
      local key, value = KEYS[index], values[index - from + 1]
      if value and value:sub(1, #own_stamp) == own_stamp then
        owned = owned + 1
      elseif not refusal then
        -- MGET does not see a key of another type.
        local is_held = value or has_holders and call('EXISTS', key) == 1
        refusal = (is_held or has_someone_ahead(key, rank)) and index or nil
      end
    end
  end
  return refusal, owned
end

for index = 1, owned_count do
  if not is_missing[index] then
    note_freed(KEYS[index])
  end
end

for index = owned_count + 1, owned_count + stand_count do
  take_place(KEYS[index], next_word())
end

while ARGV[at] do
  local last, rank, queue = first_wanted + ARGV[at] - 1, next_word(), next_word()
  local refusal, owned = find_refusal(first_wanted, last, ARGV[at + 1], rank)
  if refusal then
    notes[#notes + 1] = { refusal, occupant(KEYS[refusal]), owned }
    if queue == 'true' then
      take_place(KEYS[refusal], rank)
    end
    -- A demoted primary would go on answering "busy" if nothing were written.
    must_write = true
  else
    grant(first_wanted, last, ARGV[at + 1], ARGV[at + 2])
  end
  first_wanted, at = last + 1, at + 3
end

save_lines_and_wake()
-- Waiters time their tickets by the clock in the reply.
now_us()
return reply()
