-- The operations on locks. Each takes the range of its KEYS and the position of its arguments,
-- and returns its reply and how many arguments it had. A `stamp` is the start of a record, up to
-- and including its token.

local DONE, MISSING, REFUSED, FOUND = 0, 1, 2, 3

local fence = 0

-- Every grant of one call shares a fence, since no key is granted twice.
local function take_fence()
  if fence == 0 then
    fence = now_us()
    local latest = tonumber(call('SET', fence_key, format('%d', fence), 'GET')) or 0
    if latest >= fence then
      fence = latest + 1
      call('SET', fence_key, format('%d', fence))
    end
  end
end

-- Splits KEYS[first..last] into the keys that bear `stamp`, and a reply that lists the rest.
local function find_owned(first, last, stamp)
  local owned, count, reply, record = {}, 0, DONE, nil
  for from = first, last, CHUNK do
    local values = call('MGET', unpack(KEYS, from, chunk_end(from, last)))
    for offset = 1, #values do
      local value, index = values[offset], from + offset - 1
      if value and (value == record or sub(value, 1, #stamp) == stamp) then
        record, count = value, count + 1
        owned[count] = KEYS[index]
      else
        reply = reply == DONE and { MISSING } or reply
        reply[#reply + 1] = index - first
      end
    end
  end
  return owned, reply
end

local function free(keys, first, last)
  for from = 1, #keys, CHUNK do
    call('DEL', unpack(keys, from, chunk_end(from, #keys)))
  end
  if read_lines(first, last) then
    for _, key in ipairs(keys) do
      if lines[key] then
        lines[key].settled = nil
      end
    end
  end
end

local function any_exist(first, last)
  for from = first, last, CHUNK do
    if call('EXISTS', unpack(KEYS, from, chunk_end(from, last))) > 0 then
      return true
    end
  end
end

-- The position of the first key that is someone else's, or promised to someone else, and the keys
-- that an earlier copy of this same acquire took.
local function find_refusal(first, last, stamp, rank)
  local has_lines, has_holders = read_lines(first, last), any_exist(first, last)
  if not (has_lines or has_holders) then
    return
  end
  local owned, is_owned = has_holders and find_owned(first, last, stamp) or {}, {}
  for _, key in ipairs(owned) do
    is_owned[key] = true
  end
  for index = first, last do
    local key = KEYS[index]
    if not is_owned[key] and (has_someone_ahead(key, rank) or has_holders and call('EXISTS', key) == 1) then
      return index, owned
    end
  end
end

local function set_all(first, last, record, ttl)
  for from = first, last, CHUNK do
    local to = chunk_end(from, last)
    local is_set = false
    if use_msetex and to > from then
      local args, count = {}, 0
      for index = from, to do
        args[count + 1], args[count + 2], count = KEYS[index], record, count + 2
      end
      args[count + 1], args[count + 2] = 'PX', ttl
      is_set = try('MSETEX', to - from + 1, unpack(args)) == 1
      use_msetex = is_set
    end
    if not is_set then
      for index = from, to do
        call('SET', KEYS[index], record, 'PX', ttl)
      end
    end
  end
end

local operations = {}

function operations.acquire(first, last, at)
  local stamp, ttl, rank, queue, label = unpack(ARGV, at, at + 4)
  local index, owned = find_refusal(first, last, stamp, rank)
  if index then
    if queue == '1' then
      take_place(KEYS[index], rank)
    end
    -- A demoted primary would go on answering "busy" if nothing were written.
    must_write = true
    return { REFUSED, index - first, occupant(KEYS[index]), #owned }, 5
  end
  take_fence()
  set_all(first, last, format('%s%d %s ', stamp, now_us() / 1000, process) .. label, ttl)
  return DONE, 5
end

function operations.release(first, last, at)
  local owned, reply = find_owned(first, last, ARGV[at])
  free(owned, first, last)
  return reply, 1
end

function operations.renew(first, last, at)
  local owned, reply = find_owned(first, last, ARGV[at])
  for _, key in ipairs(owned) do
    call('PEXPIRE', key, ARGV[at + 1])
  end
  return reply, 2
end

function operations.stand(first, last, at)
  read_lines(first, last)
  take_place(KEYS[first], ARGV[at])
  return DONE, 1
end

