-- Shared keys and permits. This file is put in front of each script, and gives it one name:
-- open_shares.
--
-- Such a key is still one string with a TTL. Its first line is "batchlock/2 <mode> <expiry>", and
-- then comes a row for each lease: "<owner> <who> <expiry>". Each expiry is 13 digits of ms, and the
-- first line has the latest. "Now" is that less the key's TTL, so rows age with the key even if it
-- moves to a server with another clock. A row that has expired is absent.
--
-- A way to hold a key, and its usage, are numbers: 0 is free, -1 exclusive, -2 shared, and any other
-- a limit or a count of permits.
--
-- A key may have a thousand rows, and Lua hashes every string that it makes. So edits are collected,
-- and the value is put together once. Rows are in order of their owners' first 8 digits, so that a
-- renewal need not read them all. Only speed depends on that.

---@alias Row { first: integer, last: integer, expiry: number, text: string? }
---@alias Share { key: string, text: string, mode: string, expiry: number, now: number,
---  edits: Row[], edit_at: table<integer, Row>, is_cut: boolean?, new_row: string?,
---  new_expiry: number?, offset: integer? } With an offset, the text is only a piece of the value.

local function open_shares()
  local HEADER_SIZE, DIGITS = 33, 13
  -- A search reads so many bytes at each step, and at its end. It may miss a row longer than a step.
  local PROBE, PIECE = 512, 2048
  local call, find, format, sub = redis.call, string.find, string.format, string.sub

  ---@type table<string, Share>, Share[]
  local by_key, edited = {}, {}

  ---@param key string
  ---@param text string
  ---@param now number?
  ---@return Share?
  local function open(key, text, now)
    local mode, expiry = text:match('^batchlock/2 (%l+) (%d+)\n')
    local is_ours = (mode == 'shared' or mode == 'permit') and #expiry == DIGITS
    local left = is_ours and (now and expiry - now or call('PTTL', key)) or 0
    by_key[key] = left > 0 and {
      key = key, text = text, mode = mode, expiry = expiry + 0, now = expiry - left,
      edits = {}, edit_at = {},
    } or nil
    return by_key[key]
  end

  -- Where the first row that starts in `text` belongs in the order.
  ---@param text string
  ---@return number
  local function place_of(text)
    return tonumber(text:match('\n(%x%x%x%x%x%x%x%x)') or '', 16) or math.huge
  end

  -- An offset a little before the rows of this `place`, by binary search.
  ---@param read fun(offset: integer, size: integer): string
  ---@param place number
  ---@return integer
  local function seek(read, place)
    local offset = 0
    for power = 18, 10, -1 do
      local further = offset + 2 ^ power
      offset = place_of(read(further, PROBE)) < place and further or offset
    end
    return offset
  end

  -- The edit that puts the text of a new `row` after all others of its place.
  ---@param text string
  ---@param row string
  ---@return Row
  local function insertion(text, row)
    local next_place = place_of('\n' .. row) + 1
    local at = seek(function(from, size) return sub(text, from + 1, from + size) end, next_place)
    repeat
      at = find(text, '\n', at + 1, true) or #text
    until place_of(sub(text, at, at + 8)) >= next_place
    return { first = at + 1, last = at, expiry = 0, text = row }
  end

  -- The row that starts at `first`, as edited so far.
  ---@param share Share
  ---@param first integer
  ---@return Row?
  local function row_at(share, first)
    local last = find(share.text, '\n', first, true)
    local expiry = last and tonumber(sub(share.text, last - DIGITS, last - 1)) or 0
    return share.edit_at[first] or last and { first = first, last = last, expiry = expiry }
  end

  ---@param share Share
  ---@param row Row
  ---@param expiry number
  local function edit(share, row, expiry)
    if not share.edits[1] and not share.new_row then
      edited[#edited + 1] = share
    end
    if not share.edit_at[row.first] then
      share.edits[#share.edits + 1], share.edit_at[row.first] = row, row
    end
    row.expiry = expiry
  end

  -- How many rows are live, where the first to expire starts, the latest expiry, and where each of
  -- the expired rows starts.
  ---@param share Share
  ---@return integer, integer?, number, integer[]
  local function survey(share)
    local text, now, edit_at = share.text, share.now, share.edit_at
    local count, soonest, soonest_expiry, latest, expired = 0, nil, math.huge, 0, {}
    local first, last = HEADER_SIZE + 1, find(text, '\n', HEADER_SIZE + 1, true)
    while last do
      local expiry = edit_at[first] and edit_at[first].expiry
        or tonumber(sub(text, last - DIGITS, last - 1)) or 0
      if expiry <= now then
        expired[#expired + 1] = first
      else
        count, latest = count + 1, expiry > latest and expiry or latest
        if expiry < soonest_expiry then
          soonest, soonest_expiry = first, expiry
        end
      end
      first, last = last + 1, find(text, '\n', last + 1, true)
    end
    return count, soonest, latest, expired
  end

  ---@param mode string
  ---@param expiry number
  ---@return string
  local function header(mode, expiry)
    return format('batchlock/2 %s %013.0f\n', mode, expiry)
  end

  ---@param share Share
  local function save(share)
    local key, text, edits, latest = share.key, share.text, share.edits, share.expiry
    if share.is_cut or share.new_row then
      local expired
      latest, expired = select(3, survey(share))
      for _, first in ipairs(expired) do
        edit(share, row_at(share, first), 0)
      end
    end
    latest = math.max(latest, share.new_expiry or 0)
    by_key[key] = nil
    if latest == 0 then
      return call('DEL', key)
    end
    -- The TTL is read again, or each script's running time would slow the rows' clock. And unlike
    -- the writes below, this may be a script's first when memory is full.
    call('PEXPIRE', key, format('%.0f', math.max(latest - share.expiry + call('PTTL', key), 1)))

    if share.offset then
      local at = share.offset + edits[1].last - DIGITS - 1
      call('SETRANGE', key, format('%.0f', at), format('%013.0f', edits[1].expiry))
      return call('SETRANGE', key, '0', header(share.mode, latest))
    end
    edits[#edits + 1] = share.new_row and insertion(text, share.new_row)
    -- An insertion starts where the next row does, but ends before that.
    table.sort(edits, function(a, b) return a.first + a.last < b.first + b.last end)
    local pieces, from = { header(share.mode, latest) }, HEADER_SIZE + 1
    for _, row in ipairs(edits) do
      local is_kept = row.expiry > 0
      pieces[#pieces + 1] = sub(text, from, (is_kept and row.last - DIGITS or row.first) - 1)
      pieces[#pieces + 1] = is_kept and format('%013.0f\n', row.expiry) or row.text
      from = row.last + 1
    end
    pieces[#pieces + 1] = sub(text, from)
    text = table.concat(pieces)
    call('SET', key, text, 'XX', 'KEEPTTL')
    open(key, text, share.now)
  end

  local shares = {}

  -- The key's rows, if it has any. Its `value` is read unless it is given.
  ---@param key string
  ---@param value string?
  ---@return Share?
  function shares.read(key, value)
    return by_key[key] or open(key, value or call('MGET', key)[1] or '')
  end

  -- Only as much of the key's rows as it takes to extend the owner's, which is then done in place.
  -- Nil if the user may not do that, or the row is not all there where it belongs.
  ---@param key string
  ---@param owner string
  ---@return Share?
  function shares.read_one_row(key, owner)
    local may = redis.acl_check_cmd
    if not (may and may('GETRANGE', key, '0', '0') and may('SETRANGE', key, '0', '')) then
      return nil
    end
    local function read(offset, size)
      local last = format('%.0f', offset + size - 1)
      local piece = redis.pcall('GETRANGE', key, format('%.0f', offset), last)
      return type(piece) == 'string' and piece or ''
    end
    local start, head = '\n' .. owner .. ' ', read(0, PIECE)
    local offset = #head == PIECE and seek(read, place_of(start)) or 0
    local piece = offset > 0 and read(offset, PIECE) or head
    local before = find(piece, start, 1, true)
    local share = before and find(piece, '\n', before + 1, true) and open(key, head)
    if share then
      share.offset, share.text = offset, piece
    end
    return share
  end

  -- The owner's row, if it is live.
  ---@param share Share?
  ---@param owner string
  ---@return Row?
  function shares.find(share, owner)
    local before = share and find(share.text, '\n' .. owner .. ' ', 1, true)
    local row = before and row_at(share, before + 1)
    return row and row.expiry > share.now and row or nil
  end

  -- Makes the owner's row last for at least `ttl`, and returns whether it has one.
  ---@param share Share?
  ---@param owner string
  ---@param ttl string
  ---@return boolean
  function shares.extend(share, owner, ttl)
    local row = shares.find(share, owner)
    if row then
      edit(share, row, math.max(row.expiry, share.now + ttl))
      share.new_expiry = math.max(share.new_expiry or 0, row.expiry)
    end
    return row ~= nil
  end

  -- Removes the owner's row, and returns whether it had one.
  ---@param share Share?
  ---@param owner string
  ---@return boolean
  function shares.remove(share, owner)
    local row = shares.find(share, owner)
    if row then
      edit(share, row, 0)
      share.is_cut = true
    end
    return row ~= nil
  end

  -- Gives the owner a row on a key that is free or has rows of this mode, and saves the key.
  ---@param key string
  ---@param mode string
  ---@param owner string
  ---@param who string
  ---@param ttl string
  ---@param clock integer the server's time in µs
  function shares.add(key, mode, owner, who, ttl, clock)
    local share = shares.read(key)
    if not shares.extend(share, owner, ttl) then
      local expiry = (share and share.now or math.floor(clock / 1000)) + ttl
      -- A newline in a label would forge a row.
      local escaped = who:gsub('[\\\n]', { ['\\'] = '\\\\', ['\n'] = '\\n' })
      local row = owner .. ' ' .. escaped .. format(' %013.0f\n', expiry)
      if not share then
        return call('SET', key, header(mode, expiry) .. row, 'PX', ttl)
      end
      edited[#edited + 1], share.new_row, share.new_expiry = share, row, expiry
    end
    shares.save()
  end

  -- The key's usage, whether that leaves room for `way`, and in how many ms an expiry will change it.
  ---@param key string
  ---@param way number
  ---@return number, boolean, number
  function shares.look(key, way)
    local ttl = call('PTTL', key)
    local share = ttl ~= -2 and shares.read(key)
    if not share then
      return ttl == -2 and 0 or -1, ttl == -2, ttl
    elseif share.mode == 'shared' then
      return -2, way == -2, ttl
    end
    local count, soonest = survey(share)
    count = math.max(count, 1)
    return count, count < way, soonest and row_at(share, soonest).expiry - share.now or ttl
  end

  -- { ttl, value } if the key exists, and its usage. The value is false unless the key is a string.
  -- Of a key with rows it shows only the one that expires first.
  ---@param key string
  ---@return table|false, number
  function shares.one_occupant(key)
    local ttl = call('PTTL', key)
    if ttl == -2 then
      return false, 0
    end
    local value = by_key[key] and by_key[key].text or call('MGET', key)[1]
    local share, count, soonest = shares.read(key, value or ''), nil, nil
    if share then
      count, soonest = survey(share)
    end
    if not soonest then
      return { ttl, value }, -1
    end
    local row = row_at(share, soonest)
    local text = header(share.mode, row.expiry) .. sub(share.text, row.first, row.last)
    return { row.expiry - share.now, text }, share.mode == 'shared' and -2 or count
  end

  -- Writes the keys that were edited.
  function shares.save()
    for _, share in ipairs(edited) do
      save(share)
    end
    edited = {}
  end

  return shares
end

