-- Every operation on the records of one kind, each of them atomic.
--
-- history  hash: the format, the first and the latest revision, and by kind the latest forgotten one
-- records  hash: key to "REVISION EXPIRES VALUE"; EXPIRES is empty for never
-- changes  sorted set: key by revision, deleted keys too
-- expiry   sorted set: key by the time at which it expires or was deleted
local history, records, changes, expiry = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local operation = ARGV[1]
local FORMAT = '1'

-- Lua would write a large number with an exponent.
local function digits(number) return string.format('%.0f', number) end

local time = redis.call('TIME')
local micros = time[1] * 1000000 + time[2]
local now = math.floor(micros / 1000)

local format, first, latest, forgotten =
  unpack(redis.call('HMGET', history, 'format', 'first', 'latest', records))
if not format then
  -- Revisions follow the clock, so none comes back after the server has lost its data.
  first, latest = digits(micros), digits(micros)
  redis.call('HSET', history, 'format', FORMAT, 'first', first, 'latest', latest)
elseif format ~= FORMAT then
  return redis.error_reply('FORMAT ' .. format)
end
forgotten = tonumber(forgotten or first)

local function read(key)
  local record = redis.call('HGET', records, key)
  if not record then return end
  local revision, expires, value = string.match(record, '^(%d+) (%d*) (.*)$')
  if expires == '' or tonumber(expires) > now then return revision, value end
end

local function get(key)
  local revision, value = read(key)
  return revision and { revision, value } or false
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
  local revision = digits(math.max(latest + 1, micros))
  local expires = life == '' and '' or digits(math.max(now + life, 0))
  redis.call('HSET', history, 'latest', revision)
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
    local revision, value = read(key)
    if revision then
      table.insert(put, { key, revision, value })
    elseif not complete then
      table.insert(deleted, key)
    end
  end
  return { latest, complete and 1 or 0, put, deleted }
end

return ({ get = get, write = write, list = list })[operation](unpack(ARGV, 2))
