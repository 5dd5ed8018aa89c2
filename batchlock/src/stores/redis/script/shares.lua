-- Shared keys and permits. This file is put in front of every script, and defines open_shares.
--
-- Such a key is one string with a TTL, called a list here. Its first line is
-- "batchlock/2 <mode> <expiry>". Each further line is a share, which is one lease on the key:
-- "<owner> <details> <expiry>". An expiry is 13 digits of ms, and the first line has the latest one.
-- "Now" is that expiry less the key's TTL, so shares age with their key even if it moves to a server
-- with another clock. A share that has expired counts as absent.
--
-- Modes and usages are numbers: 0 is free, -1 is exclusive and -2 is shared. A positive number is a
-- permit's limit, or the count of permits that are held.
--
-- A key may have a thousand shares, and Lua hashes every string that it makes. So edits are
-- collected, and the value is put together once. Shares are sorted by the first 8 digits of their
-- owners, their "place", so that a renewal need not read them all. Only speed depends on that order.

---@alias Share { first: integer, last: integer, expiry: number, text: string? }
---@alias ShareList { key: string, text: string, mode: string, expiry: number, now: number,
---  edits: Share[], edit_at: table<integer, Share>, is_cut: boolean?, new_share: string?,
---  new_expiry: number?, offset: integer? } With an offset, the text is only a piece of the value.

local function open_shares()
  local HEADER_SIZE, DIGITS = 33, 13
  -- A search reads PROBE bytes at each step, and PIECE bytes at its end. It may miss a share that
  -- is longer than a step, and the caller then reads the whole value.
  local PROBE, PIECE = 512, 2048
  local call, find, format, sub = redis.call, string.find, string.format, string.sub

  ---@type table<string, ShareList>, ShareList[]
  local by_key, edited = {}, {}

  ---@param key string
  ---@param text string
  ---@param now number?
  ---@return ShareList?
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

  -- The place of the first share that starts in `text`.
  ---@param text string
  ---@return number
  local function place_of(text)
    return tonumber(text:match('\n(%x%x%x%x%x%x%x%x)') or '', 16) or math.huge
  end

  -- Finds an offset a little before the shares of this `place`, by binary search.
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

  -- The edit that inserts the text of a new `share` after all the others of its place.
  ---@param text string
  ---@param share string
  ---@return Share
  local function insertion(text, share)
    local next_place = place_of('\n' .. share) + 1
    local at = seek(function(from, size) return sub(text, from + 1, from + size) end, next_place)
    repeat
      at = find(text, '\n', at + 1, true) or #text
    until place_of(sub(text, at, at + 8)) >= next_place
    return { first = at + 1, last = at, expiry = 0, text = share }
  end

  -- The share that starts at the offset `first`, with any edit that has been made to it.
  ---@param list ShareList
  ---@param first integer
  ---@return Share?
  local function share_at(list, first)
    local last = find(list.text, '\n', first, true)
    local expiry = last and tonumber(sub(list.text, last - DIGITS, last - 1)) or 0
    return list.edit_at[first] or last and { first = first, last = last, expiry = expiry }
  end

  ---@param list ShareList
  ---@param share Share
  ---@param expiry number
  local function edit(list, share, expiry)
    if not list.edits[1] and not list.new_share then
      edited[#edited + 1] = list
    end
    if not list.edit_at[share.first] then
      list.edits[#list.edits + 1], list.edit_at[share.first] = share, share
    end
    share.expiry = expiry
  end

  -- Returns the number of live shares, where the first to expire starts, the latest expiry, and
  -- where each expired share starts.
  ---@param list ShareList
  ---@return integer, integer?, number, integer[]
  local function survey(list)
    local text, now, edit_at = list.text, list.now, list.edit_at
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

  ---@param list ShareList
  local function save(list)
    local key, text, edits, latest = list.key, list.text, list.edits, list.expiry
    if list.is_cut or list.new_share then
      local expired
      latest, expired = select(3, survey(list))
      for _, first in ipairs(expired) do
        edit(list, share_at(list, first), 0)
      end
    end
    latest = math.max(latest, list.new_expiry or 0)
    by_key[key] = nil
    if latest == 0 then
      return call('DEL', key)
    end
    -- The TTL is read again, or the running time of each script would slow the shares' clock. This
    -- write comes first, because a full server allows it as a script's first write, unlike those
    -- below.
    call('PEXPIRE', key, format('%.0f', math.max(latest - list.expiry + call('PTTL', key), 1)))

    if list.offset then
      local at = list.offset + edits[1].last - DIGITS - 1
      call('SETRANGE', key, format('%.0f', at), format('%013.0f', edits[1].expiry))
      return call('SETRANGE', key, '0', header(list.mode, latest))
    end
    edits[#edits + 1] = list.new_share and insertion(text, list.new_share)
    -- An insertion starts where the next share does, but ends before it, so it sorts first.
    table.sort(edits, function(a, b) return a.first + a.last < b.first + b.last end)
    local pieces, from = { header(list.mode, latest) }, HEADER_SIZE + 1
    for _, share in ipairs(edits) do
      local remains = share.expiry > 0
      pieces[#pieces + 1] = sub(text, from, (remains and share.last - DIGITS or share.first) - 1)
      pieces[#pieces + 1] = remains and format('%013.0f\n', share.expiry) or share.text
      from = share.last + 1
    end
    pieces[#pieces + 1] = sub(text, from)
    text = table.concat(pieces)
    call('SET', key, text, 'XX', 'KEEPTTL')
    open(key, text, list.now)
  end

  local shares = {}

  -- The key's list, or nil if it has no shares. The key is read unless its `value` is given.
  ---@param key string
  ---@param value string?
  ---@return ShareList?
  function shares.read(key, value)
    return by_key[key] or open(key, value or call('MGET', key)[1] or '')
  end

  -- Reads only as much of the key's list as is needed to extend the owner's share in place. Returns
  -- nil if the user lacks the rights for that, or if the search does not find the whole share.
  ---@param key string
  ---@param owner string
  ---@return ShareList?
  function shares.read_one_share(key, owner)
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
    local list = before and find(piece, '\n', before + 1, true) and open(key, head)
    if list then
      list.offset, list.text = offset, piece
    end
    return list
  end

  -- The owner's share, if it is live.
  ---@param list ShareList?
  ---@param owner string
  ---@return Share?
  function shares.find(list, owner)
    local before = list and find(list.text, '\n' .. owner .. ' ', 1, true)
    local share = before and share_at(list, before + 1)
    return share and share.expiry > list.now and share or nil
  end

  -- The owners of the live shares.
  ---@param list ShareList
  ---@return string[]
  function shares.owners(list)
    local owners = {}
    for first, owner in list.text:gmatch('\n()(%S+) ') do
      local share = share_at(list, first)
      owners[#owners + 1] = share and share.expiry > list.now and owner or nil
    end
    return owners
  end

  -- Deletes a key of any kind, which has no unsaved edits.
  ---@param key string
  function shares.delete(key)
    by_key[key] = nil
    call('DEL', key)
  end

  -- Makes the owner's share last for at least `ttl`. Returns whether the owner has one.
  ---@param list ShareList?
  ---@param owner string
  ---@param ttl string
  ---@return boolean
  function shares.extend(list, owner, ttl)
    local share = shares.find(list, owner)
    if share then
      edit(list, share, math.max(share.expiry, list.now + ttl))
      list.new_expiry = math.max(list.new_expiry or 0, share.expiry)
    end
    return share ~= nil
  end

  -- Removes the owner's share. Returns whether the owner had one.
  ---@param list ShareList?
  ---@param owner string
  ---@return boolean
  function shares.remove(list, owner)
    local share = shares.find(list, owner)
    if share then
      edit(list, share, 0)
      list.is_cut = true
    end
    return share ~= nil
  end

  -- Gives the owner a share of a key that is free or is held in this mode, and saves the key.
  ---@param key string
  ---@param mode string
  ---@param owner string
  ---@param details string
  ---@param ttl string
  ---@param clock integer the server's time in µs
  function shares.add(key, mode, owner, details, ttl, clock)
    local list = shares.read(key)
    if not shares.extend(list, owner, ttl) then
      local expiry = (list and list.now or math.floor(clock / 1000)) + ttl
      -- A newline in a label would forge another share.
      local escaped = details:gsub('[\\\n]', { ['\\'] = '\\\\', ['\n'] = '\\n' })
      local share = owner .. ' ' .. escaped .. format(' %013.0f\n', expiry)
      if not list then
        return call('SET', key, header(mode, expiry) .. share, 'PX', ttl)
      end
      edited[#edited + 1], list.new_share, list.new_expiry = list, share, expiry
    end
    shares.save()
  end

  -- Returns the key's usage, whether that leaves room for the `wanted` mode, and the ms until an
  -- expiry changes the usage. This applies the compatibility table of `protocol/mode.rs`.
  ---@param key string
  ---@param wanted number
  ---@return number, boolean, number
  function shares.look(key, wanted)
    local ttl = call('PTTL', key)
    local list = ttl ~= -2 and shares.read(key)
    if not list then
      return ttl == -2 and 0 or -1, ttl == -2, ttl
    elseif list.mode == 'shared' then
      return -2, wanted == -2, ttl
    end
    local count, soonest = survey(list)
    count = math.max(count, 1)
    return count, count < wanted, soonest and share_at(list, soonest).expiry - list.now or ttl
  end

  -- Returns the key's usage, and its TTL and value if it exists. The value is false unless the key is
  -- a string. Of a list, it has only the share that expires first.
  ---@param key string
  ---@return number, number?, string|false?
  function shares.one_holder(key)
    local ttl = call('PTTL', key)
    if ttl == -2 then
      return 0
    end
    local value = by_key[key] and by_key[key].text or call('MGET', key)[1]
    local list, count, soonest = shares.read(key, value or ''), nil, nil
    if list then
      count, soonest = survey(list)
    end
    if not soonest then
      return -1, ttl, value
    end
    local share = share_at(list, soonest)
    local text = header(list.mode, share.expiry) .. sub(list.text, share.first, share.last)
    return list.mode == 'shared' and -2 or count, share.expiry - list.now, text
  end

  -- Writes the keys that were edited.
  function shares.save()
    for _, list in ipairs(edited) do
      save(list)
    end
    edited = {}
  end

  return shares
end

