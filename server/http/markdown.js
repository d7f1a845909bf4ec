// Markdown to DOM nodes. A model's text is untrusted: it only ever becomes text nodes, and the address of a link to the web.
// It may stop anywhere, as a stream does. Spans and nesting have limits, so that no text takes long.
const MOST_DEPTH = 12;
const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})/, HEADING = /^ {0,3}(#{1,6}) (.*)/, QUOTE = /^ {0,3}> ?/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/, ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) /;
const SPANS = new RegExp([
  /\\(?<escaped>[!-\/:-@\[-`\{-~])/u,
  /(?<!`)(?<ticks>`{1,9})(?!`)(?<code>[^]{1,500}?)(?<!`)\k<ticks>(?!`)/u,
  /!?\[(?<label>[^\[\]]{0,500})\]\((?<address>(?:[^\s()]|\([^\s()]{0,99}\)){1,999})(?: "[^"]{0,99}")?\)/u,
  /(?<bare>https?:\/\/[^\s<>]{0,999}[\w\/])/u,
  /\*\*(?!\s)(?<strong>[^]{1,500}?)(?<!\s)\*\*(?!\*)/u,
  /\*(?![\s*])(?<em>(?:\*\*|[^*]){1,500}?)(?<!\s)\*(?!\*)/u,
  /(?<![\p{L}\p{N}_])(?<bars>__?)(?![\s_])(?<barred>[^]{1,500}?)(?<![\s_])\k<bars>(?![\p{L}\p{N}_])/u,
  /~~(?!\s)(?<del>[^]{1,500}?)~~/u,
].map(each => each.source).join("|"), "gu");

function markdown(text) {
  return blocks(text.replace(/^\t+/gm, tabs => "    ".repeat(tabs.length)).split(/\r?\n/), 0);
}

function element(tag, children = [], properties = {}) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children) made.append(child);
  return made;
}

function blocks(lines, depth) {
  if (depth > MOST_DEPTH) return [element("p", [lines.join("\n")])];
  const made = [];
  let at = 0, found;
  const indent = line => line.search(/\S|$/);
  const beginsTable = () => lines[at].includes("|") && lines[at + 1]?.includes("|")
    && cells(lines[at + 1]).every(cell => /^:?-+:?$/.test(cell));

  // The line that is next, and those after it that pass.
  function take(passes) {
    const start = at++;
    while (at < lines.length && passes(lines[at])) at++;
    return lines.slice(start, at);
  }

  function list([, margin, number]) {
    const items = [];
    while ((found = ITEM.exec(lines[at] ?? "")) && !found[2] === !number && !RULE.test(lines[at])) {
      const width = found[0].length, [first, ...rest] = take(line => !line.trim() || indent(line) > margin.length + 1);
      const inner = rest.map(line => line.slice(Math.min(width, indent(line))));
      items.push(element("li", blocks([first.slice(width), ...inner], depth + 1)));
    }
    return number ? element("ol", items, { start: +number }) : element("ul", items);
  }

  while (at < lines.length) {
    const line = lines[at];
    if (!line.trim()) {
      at++;
    } else if (found = FENCE.exec(line)) {
      const [, margin, fence] = found, code = take(line => !line.trim().startsWith(fence) || /[^\s`~]/.test(line)).slice(1);
      made.push(element("pre", [code.map(line => line.slice(Math.min(margin.length, indent(line)))).join("\n")]));
      at++;
    } else if (found = HEADING.exec(line)) {
      made.push(element(`h${Math.min(found[1].length + 1, 6)}`, spans(found[2], depth)));  // the page has the h1
      at++;
    } else if (RULE.test(line)) {
      made.push(element("hr"));
      at++;
    } else if (QUOTE.test(line)) {
      made.push(element("blockquote", blocks(take(line => QUOTE.test(line)).map(line => line.replace(QUOTE, "")), depth + 1)));
    } else if (found = ITEM.exec(line)) {
      made.push(list(found));
    } else if (beginsTable()) {
      made.push(table(take(line => line.includes("|")).map(cells), depth));
    } else {
      const goesOn = line => line.trim() && ![FENCE, HEADING, RULE, QUOTE, ITEM].some(each => each.test(line)) && !beginsTable();
      made.push(element("p", spans(take(goesOn).join("\n").trim(), depth)));
    }
  }
  return made;
}

function cells(line) {
  return line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map(cell => cell.trim().replaceAll("\\|", "|"));
}

function table([head, marks, ...body], depth) {
  const sides = marks.map(mark => !mark.endsWith(":") ? "" : mark.startsWith(":") ? "center" : "right");
  const row = (texts, tag) => element("tr", texts.map((text, at) => element(tag, spans(text, depth), { className: sides[at] ?? "" })));
  return element("table", [row(head, "th"), ...body.map(texts => row(texts, "td"))]);
}

function spans(text, depth) {
  const made = [];
  let end = 0;
  for (const found of depth > MOST_DEPTH ? [] : text.matchAll(SPANS)) {
    made.push(text.slice(end, found.index), span(found.groups, depth + 1) ?? found[0]);
    end = found.index + found[0].length;
  }
  return [...made, text.slice(end)];
}

function span({ escaped, code, label, address, bare, strong, em, bars, barred, del }, depth) {
  if (escaped) return escaped;
  if (code) return element("code", [code.replace(/^ (.+) $/, "$1")]);
  if (bare) return link([bare], bare);
  if (address) return link(label ? spans(label, depth) : [address], address);  // a picture too: loading it could leak the chat
  return element(del ? "del" : strong || bars === "__" ? "strong" : "em", spans(strong ?? em ?? barred ?? del, depth));
}

function link(children, href) {
  return /^https?:\/\//i.test(href) ? element("a", children, { href, title: href, target: "_blank", rel: "noreferrer" }) : null;
}
