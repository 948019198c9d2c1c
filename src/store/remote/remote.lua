-- Every operation on the records of one kind, each of them atomic.
--
-- history  hash: the format, the first and the latest revision, and by kind the latest forgotten one;
--          `lost`, the revision at which a loss of data was flagged, until it is `accepted`
-- records  hash: key to "REVISION EXPIRES VALUE"; EXPIRES is empty for never
-- changes  sorted set: key by revision, deleted keys too
-- expiry   sorted set: key by the time at which it expires or was deleted
-- writers  sorted set: connection by the revision of its last write
local history, records, changes, expiry, writers = unpack(KEYS)
local writer, is_strict, seen_first, seen_writer, seen, operation = unpack(ARGV, 1, 6)
local MAX_WRITERS = 10000
local FORMAT = '1'

-- Lua would write a large number with an exponent.
local function digits(number) return string.format('%.0f', number) end

local time = redis.call('TIME')
local micros = time[1] * 1000000 + time[2]
local now = math.floor(micros / 1000)

local format, first, latest, forgotten, lost, accepted =
  unpack(redis.call('HMGET', history, 'format', 'first', 'latest', records, 'lost', 'accepted'))
if not format then
  -- Revisions follow the clock, so none comes back after the server has lost its data.
  first, latest = digits(micros), digits(micros)
  redis.call('HSET', history, 'format', FORMAT, 'first', first, 'latest', latest)
elseif format ~= FORMAT then
  return redis.error_reply('FORMAT ' .. format)
end
forgotten = tonumber(forgotten or first)

local function advance(past)
  latest = digits(math.max(latest + 1, past + 1, micros))
  redis.call('HSET', history, 'latest', latest)
  if redis.call('ZADD', writers, latest, writer) == 1 then
    redis.call('ZREMRANGEBYRANK', writers, 0, -MAX_WRITERS - 1)
  end
  return latest
end

-- A restart or a failover ends every connection, so no write since can pass for the one seen.
local function has_seen_write()
  if seen == seen_first then return true end
  if first ~= seen_first or tonumber(latest) < tonumber(seen) then return false end
  if seen_writer == '' then return true end
  local last = redis.call('ZSCORE', writers, seen_writer)
  if last then return tonumber(last) >= tonumber(seen) end
  local oldest = redis.call('ZRANGE', writers, -MAX_WRITERS, -MAX_WRITERS, 'WITHSCORES')[2]
  return oldest ~= nil and tonumber(oldest) > tonumber(seen)
end

local is_intact = has_seen_write()
if not is_intact then
  writer = writer .. '+'
  if not lost and tonumber(accepted or 0) <= tonumber(seen) then
    lost = advance(seen)
    redis.call('HSET', history, 'lost', lost)
  end
end
if is_strict == '1' and (lost or not is_intact) then return redis.error_reply('LOST data') end

local function review() return { is_intact and 1 or 0, lost } end

local function accept()
  redis.call('HSET', history, 'accepted', advance(seen))
  return redis.call('HDEL', history, 'lost')
end

local function read(key)
  local record = redis.call('HGET', records, key)
  if not record then return end
  local revision, expires, value = string.match(record, '^(%d+) (%d*) (.*)$')
  if expires == '' then return revision, value, false end
  if tonumber(expires) > now then return revision, value, digits(expires - now) end
end

local function get(key)
  local revision, value, life = read(key)
  return revision and { revision, value, life } or false
end

local function sweep(before)
  for _, key in ipairs(redis.call('ZRANGEBYSCORE', expiry, '-inf', digits(before), 'LIMIT', 0, 100)) do
    forgotten = math.max(forgotten, tonumber(redis.call('ZSCORE', changes, key) or 0))
    redis.call('HSET', history, records, digits(forgotten))
    redis.call('HDEL', records, key)
    redis.call('ZREM', changes, key)
    redis.call('ZREM', expiry, key)
  end
end

-- An empty value deletes. Times are relative, so that only the server's clock counts.
local function write(key, expect, value, life, memory)
  local present = read(key)
  if not (expect == 'anything' or expect == (present and 'present' or 'absent') or expect == present) then
    return false
  end
  sweep(now - memory)
  local revision = advance(0)
  local expires = life == '' and '' or digits(math.max(now + life, 0))
  redis.call('ZADD', changes, revision, key)
  if value == '' then
    redis.call('HDEL', records, key)
    expires = digits(now)
  else
    redis.call('HSET', records, key, revision .. ' ' .. expires .. ' ' .. value)
  end
  if expires == '' then redis.call('ZREM', expiry, key) else redis.call('ZADD', expiry, expires, key) end
  return revision
end

local function list(since)
  local complete = tonumber(since) < forgotten or tonumber(since) > tonumber(latest)
  local put, deleted = {}, {}
  for _, key in ipairs(redis.call('ZRANGEBYSCORE', changes, complete and '-inf' or '(' .. since, '+inf')) do
    local revision, value, life = read(key)
    if revision then
      table.insert(put, { key, revision, value, life })
    elseif not complete then
      table.insert(deleted, key)
    end
  end
  return { complete and 1 or 0, put, deleted }
end

local operations = { get = get, write = write, list = list, review = review, accept = accept }
local answer = operations[operation](unpack(ARGV, 7))
-- An earlier version of Keystile does not name itself.
local last = redis.call('ZRANGEBYSCORE', writers, latest, latest)[1]
return { answer, first, last or '', latest }
