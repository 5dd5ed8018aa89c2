-- All the lines of one slot share a hash. A field is a lock key, and its value has a row for each
-- waiting locker, best first: "<rank> <locker> <expiry in µs>\n".

---@alias Place { rank: string, locker: string, expiry: string }
---@alias Line { [integer]: Place, key: string, settled: Place?, changed: boolean? }

local PLACE_TTL_MS = 1200

local lines, lines_read, must_write = {}, {}, false

---@param key string
---@param text string
---@return Line
local function add_line(key, text)
  local line = { key = key }
  for rank, locker, expiry in text:gmatch('(%S+) (%S+) (%S+)\n') do
    local place = { rank = rank, locker = locker, expiry = expiry }
    -- The head that needs no wake-up, unless the key is freed.
    line.settled = line.settled or place
    if tonumber(expiry) > now_us() then
      line[#line + 1] = place
    else
      line.changed = true
    end
  end
  lines[key], lines_read[#lines_read + 1] = line, line
  return line
end

for from = 1, lines_key and key_count or 0, CHUNK do
  local texts = call('HMGET', lines_key, unpack(KEYS, from, chunk_end(from, key_count)))
  for offset = 1, #texts do
    local key = KEYS[from + offset - 1]
    if texts[offset] and not lines[key] then
      add_line(key, texts[offset])
    end
  end
end

---@param key string
local function note_freed(key)
  if lines[key] then
    lines[key].settled = nil
  end
end

-- A busy hash never expires, so each write also clears out a few lines whose lockers all died.
local function sweep_lines()
  local sample = call('HRANDFIELD', lines_key, '2', 'WITHVALUES')
  for index = 1, #sample, 2 do
    local is_dead = true
    for expiry in sample[index + 1]:gmatch('(%S+)\n') do
      is_dead = is_dead and tonumber(expiry) <= now_us()
    end
    if is_dead then
      call('HDEL', lines_key, sample[index])
    end
  end
end

local function save_lines_and_wake()
  for _, line in ipairs(lines_read) do
    local head, settled = line[1], line.settled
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
    local is_same = head and settled and settled.rank == head.rank and settled.locker == head.locker
    if head and not is_same and call('EXISTS', line.key) == 0 then
      -- Without channel rights this fails, and the waiter polls instead.
      local prefix = lines_key:match('^[^\255]*')
      redis.pcall('PUBLISH', prefix .. 'wake:' .. head.locker, head.rank .. ' ' .. line.key)
    end
  end
  if must_write and call('PEXPIRE', lines_key, string.format('%d', PLACE_TTL_MS)) == 1 then
    sweep_lines()
  end
end

-- {ttl, value} for a key that exists, where the value is false unless the key is a string.
---@param key string
---@return table|false
local function occupant(key)
  local ttl = call('PTTL', key)
  return ttl ~= -2 and { ttl, call('MGET', key)[1] }
end

