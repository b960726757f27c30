-- Makes random calls to the library functions that Larder implements in Rust, and returns each call with its results.
-- ARGV holds the seed and the number of rounds.
math.randomseed(ARGV[1])
local random = math.random

local PATTERN_PIECES = {
  'a', 'b', '1', ' ', '\0', '.', '%a', '%d', '%s', '%W', '%z', '%', '^', '$', '(', '(', ')', ')', '()', '%1', '%2',
  '*', '*', '+', '-', '-', '?', '[ab]', '[^a]', '[a-c]', '[%a-z]', '[]]', '[a-%%]', '[%]-a]', '[', ']',
  '%b()', '%bab', '%b', '%f[a]', '%f[%z]', '%f',
}
local SUBJECT_PIECES = {'a', 'a', 'b', 'c', '1', ' ', '(', ')', '-', ']', '\0', '%', '^'}
local TEMPLATE_PIECES = {'x', '-', '%0', '%1', '%2', '%%', '%'}

local function draw_text(pieces, max_count)
  local text = ''
  for _ = 1, random(0, max_count) do text = text .. pieces[random(#pieces)] end
  return text
end

local function format_values(...)
  local texts = {}
  for index = 1, select('#', ...) do
    local value = select(index, ...)
    texts[index] = (type(value) == 'table' or type(value) == 'function') and type(value) or tostring(value)
  end
  return table.concat(texts, ', ')
end

local function collect_matches(subject, pattern)
  local matches = {}
  for first, second in subject:gmatch(pattern) do matches[#matches + 1] = format_values(first, second) end
  return unpack(matches)
end

local lines = {}
local function record_call(name, callee, ...)
  lines[#lines + 1] = name .. '(' .. format_values(...) .. ') -> ' .. format_values(pcall(callee, ...))
end

for _ = 1, ARGV[2] do
  local subject, pattern = draw_text(SUBJECT_PIECES, 10), draw_text(PATTERN_PIECES, 6)
  local template, index = draw_text(TEMPLATE_PIECES, 3), random(-12, 12)
  record_call('find', string.find, subject, pattern)
  record_call('find', string.find, subject, pattern, index)
  record_call('match', string.match, subject, pattern, index)
  record_call('gmatch', collect_matches, subject, pattern)
  record_call('gsub', string.gsub, subject, pattern, template)
  record_call('gsub', string.gsub, subject, pattern, format_values, index)

  local items = {}
  for item_index = 1, random(0, 6) do items[item_index] = random(5) > 1 and random(9) or nil end
  record_call('insert', table.insert, items, index, 7)
  record_call('remove', table.remove, items, random(-1, 7))
  record_call('concat', table.concat, items, template)
  record_call('sort', table.sort, items)
  record_call('unpack', unpack, items, index, random(5))
  record_call('cmsgpack.pack', cmsgpack.pack, items)
  record_call('cjson.encode', cjson.encode, items)
end
return lines
