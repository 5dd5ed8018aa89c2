-- The operations that take no lock.

function operations.inspect(first, last)
  local reply = { FOUND }
  for index = first, last do
    reply[#reply + 1] = occupant(KEYS[index])
  end
  return reply, 0
end

function operations.evict(first, last, at)
  local expected = ARGV[at] == '1' and ARGV[at + 1]
  local found = occupant(KEYS[first])
  if not found or found[2] ~= expected then
    return { MISSING, 0 }, 2
  end
  free({ KEYS[first] }, first, last)
  return DONE, 2
end

function operations.mark(first, _, at)
  local is_set = call('SET', KEYS[first], ARGV[at], 'NX', 'PX', ARGV[at + 1])
  return is_set and DONE or { REFUSED, 0, occupant(KEYS[first]), 0 }, 2
end

function operations.ping()
  now_us()
  must_write = true
  return DONE, 0
end

