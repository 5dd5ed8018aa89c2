-- All the lines of one slot share a hash, so with nobody waiting a call pays one check. A field
-- is a lock key, and its value has a row for each waiting locker, best first:
-- "<rank> <locker> <expiry in µs>\n".

local PLACE_TTL_MS = 1200

local lines, lines_read = {}, {}
local anyone_waits, must_write

local function head_of(line)
  return line[1] and line[1].rank .. ' ' .. line[1].locker
end

local function add_line(key, text)
  local line = { key = key }
  for rank, locker, expiry in string.gmatch(text, '(%S+) (%S+) (%S+)\n') do
    -- The head that needs no wake-up, unless the key is freed.
    line.settled = line.settled or rank .. ' ' .. locker
    if tonumber(expiry) > now_us() then
      line[#line + 1] = { rank = rank, locker = locker, expiry = expiry }
    else
      line.changed = true
    end
  end
  lines[key], lines_read[#lines_read + 1] = line, line
  return line
end

-- Reads the lines of KEYS[first..last]. Returns false if there are none in the whole slot.
local function read_lines(first, last)
  if anyone_waits == nil then
    anyone_waits = lines_key ~= nil and call('EXISTS', lines_key) == 1
  end
  if anyone_waits then
    for from = first, last, CHUNK do
      local texts = call('HMGET', lines_key, unpack(KEYS, from, chunk_end(from, last)))
      for offset = 1, #texts do
        local key = KEYS[from + offset - 1]
        if texts[offset] and not lines[key] then
          add_line(key, texts[offset])
        end
      end
    end
  end
  return anyone_waits
end

local function is_ahead(place, rank)
  local theirs, mine = tonumber(place.rank), tonumber(rank)
  return theirs < mine or theirs == mine and place.locker < me
end

-- This locker's own place does not count: it has already put its own waiters in order.
local function has_someone_ahead(key, rank)
  local line = lines[key]
  local place = line and line[1]
  if place and place.locker == me then
    place = line[2]
  end
  return place and is_ahead(place, rank)
end

-- Sets this locker's place in a line that has been read. An empty rank withdraws it.
local function take_place(key, rank)
  local line = lines[key] or add_line(key, '')
  for index = #line, 1, -1 do
    if line[index].locker == me then
      table.remove(line, index)
    end
  end
  if rank ~= '' then
    local index = 1
    while line[index] and is_ahead(line[index], rank) do
      index = index + 1
    end
    local expiry = format('%d', now_us() + PLACE_TTL_MS * 1000)
    table.insert(line, index, { rank = rank, locker = me, expiry = expiry })
  end
  line.changed, anyone_waits = true, true
end

-- A busy hash never expires, so each write also clears out a few lines whose lockers all died.
local function sweep_lines()
  local sample = call('HRANDFIELD', lines_key, 2, 'WITHVALUES')
  for index = 1, #sample, 2 do
    local is_dead = true
    for expiry in string.gmatch(sample[index + 1], '(%S+)\n') do
      is_dead = is_dead and tonumber(expiry) <= now_us()
    end
    if is_dead then
      call('HDEL', lines_key, sample[index])
    end
  end
end

local function save_lines_and_wake()
  for _, line in ipairs(lines_read) do
    local head = line[1]
    if line.changed and head then
      local rows = {}
      for index, place in ipairs(line) do
        rows[index] = place.rank .. ' ' .. place.locker .. ' ' .. place.expiry .. '\n'
      end
      call('HSET', lines_key, line.key, table.concat(rows))
    elseif line.changed then
      call('HDEL', lines_key, line.key)
    end
    must_write = must_write or line.changed
    if head and head_of(line) ~= line.settled and call('EXISTS', line.key) == 0 then
      -- Without channel rights this fails, and the waiter polls instead.
      try('PUBLISH', channels .. head.locker, head.rank .. ' ' .. line.key)
    end
  end
  if must_write and call('PEXPIRE', lines_key, PLACE_TTL_MS) == 1 then
    sweep_lines()
  end
end

