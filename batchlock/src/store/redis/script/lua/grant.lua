-- Acquires. Arguments: a key count, the record, and a TTL.

---@param first integer
---@param last integer
---@param record string
---@param ttl string
local function grant(first, last, record, ttl)
  -- Every grant of one call shares a fence, since no key is granted twice.
  if fence == 0 then
    fence = now_us()
    local latest = tonumber(call('SET', fence_key, string.format('%d', fence), 'GET')) or 0
    if latest >= fence then
      fence = latest + 1
      call('SET', fence_key, string.format('%d', fence))
    end
  end
  -- Each command sets the TTL with the value, so no failure can leave a lock without one.
  while use_msetex and first < last do
    local args, size, to = {}, 0, chunk_end(first, last)
    for index = first, to do
      args[size + 1], args[size + 2], size = KEYS[index], record, size + 2
    end
    args[size + 1], args[size + 2] = 'PX', ttl
    use_msetex = redis.pcall('MSETEX', string.format('%d', size / 2), unpack(args)) == 1
    first = use_msetex and to + 1 or first
  end
  for index = first, last do
    call('SET', KEYS[index], record, 'PX', ttl)
  end
end

-- The lines follow the wanted keys in KEYS, so one command shows that nothing is in the way.
local first_wanted = owned_count + stand_count + 1
if mode == 'lock' and stand_count == 0
  and (not lines_key or count('EXISTS', first_wanted, key_count + 1) == 0)
then
  while ARGV[at] do
    local last = first_wanted + ARGV[at] - 1
    grant(first_wanted, last, ARGV[at + 1], ARGV[at + 2])
    first_wanted, at = last + 1, at + 3
  end
  return reply()
end

