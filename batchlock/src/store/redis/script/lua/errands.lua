-- The operations that take no lock. Arguments: a name, a key count, and two of its own.

if mode == 'errands' then
  local first = 1
  while ARGV[at] do
    local name, last, key = ARGV[at], first + ARGV[at + 1] - 1, KEYS[first]
    if name == 'inspect' then
      for index = first, last do
        local found = occupant(KEYS[index])
        notes[#notes + 1] = found and { index, found } or nil
      end
    elseif name == 'evict' then
      local found, expected = occupant(key), ARGV[at + 2] == '1' and ARGV[at + 3]
      if found and found[2] == expected then
        call('DEL', key)
        note_freed(key)
      else
        notes[#notes + 1] = { first }
      end
    elseif not call('SET', key, ARGV[at + 2], 'NX', 'PX', ARGV[at + 3]) then
      notes[#notes + 1] = { first, occupant(key), 0 }
    end
    first, at = last + 1, at + 4
  end
  save_lines_and_wake()
  return reply()
end

