//! Draws one exchange from a seed.

use fastrand::Rng;

use crate::support::SECRET;

pub type FieldList = Vec<(String, Vec<u8>)>;

#[derive(Clone, Debug)]
pub struct Case {
    pub method: &'static str,
    pub target: Vec<u8>,
    pub request_fields: FieldList,
    /// Only an HTTP/1.1 client sends these.
    pub http1_offer: &'static str,
    pub request_is_chunked: bool,
    pub interim: Vec<(u16, FieldList)>,
    pub status: u16,
    pub response_fields: FieldList,
    pub has_length: bool,
    pub trailers: FieldList,
    /// Seeds the liberties that an HTTP/1.1 origin takes.
    pub style: u64,
    pub request_body: Vec<u8>,
    pub response_body: Vec<u8>,
}

const SEGMENTS: &str = "v1 items a.txt @scope%2fname dir%5Cname.txt a\\b 100% 50%25 %zz caf%C3%A9 \
    caf%E9 café a;v=1 a%20b g++ . x/.. a...b {id} [0] a|b ^ \"q\" <t> `x` ~u a:b a,b=c %3F %23 * a.";
const QUERIES: &str = "a=1 f={\"a\":1} q=<b> x[]=1&x[]=2 p=a|b^c t=`x` u=/a/../b s=a+b e=100% \
    z=%zz%00%0A n=é a=1;b=2 ?? = back=\\ q='x' url=https://b.test/?c=d";
const NAMES: &str = "Accept Accept-Language user-agent X-Request-Id x_under_score X.Dotted ETag \
    Cache-Control Link Vary X-Repeated X-Repeated Content-Language Via X-Forwarded-For Origin";
const VALUES: [&[u8]; 9] = [
    b"",
    b"1",
    b"*/*",
    b"a, b;q=0.5",
    b"W/\"x y\"",
    b"tab\there",
    b"caf\xc3\xa9",
    b"caf\xe9",
    b"<https://a.test/x>; rel=preload",
];

impl Case {
    pub fn new(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        let method = pick(random, "GET GET GET HEAD POST PUT PATCH DELETE OPTIONS");
        let has_body = matches!(method, "POST" | "PUT" | "PATCH") || random.u8(..12) == 0;
        let statuses = [200, 200, 200, 201, 204, 301, 304, 404, 418, 429, 500, 599];
        let status = random.choice(statuses).unwrap();
        let offers = [
            "",
            "",
            "Connection: keep-alive\r\nKeep-Alive: 300\r\n",
            "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n",
            "Connection: Upgrade\r\nUpgrade: TLS/1.2\r\n",
        ];
        let interim = |random: &mut Rng| {
            let status = random.choice([102, 103, 103, 199]).unwrap();
            let count = random.usize(..4);
            (status, with_echo(fields(random, count), random))
        };
        let counts = [0, 2, 5, 5, 9, 9, 20, 130];
        let counts = [(); 2].map(|()| random.choice(counts).unwrap());
        let mut case = Self {
            method,
            target: target(random),
            request_fields: fields(random, counts[0]),
            http1_offer: random.choice(offers).unwrap(),
            request_is_chunked: has_body && random.bool(),
            request_body: if has_body { body(random) } else { Vec::new() },
            interim: (0..random.u8(..8).saturating_sub(5))
                .map(|_| interim(random))
                .collect(),
            status,
            response_fields: with_echo(fields(random, counts[1]), random),
            has_length: random.bool(),
            response_body: body(random),
            trailers: Vec::new(),
            style: random.u64(..),
        };
        case.add_meaningful_fields(random);
        case
    }

    pub fn response_has_body(&self) -> bool {
        self.method != "HEAD" && !matches!(self.status, 204 | 304)
    }

    fn add_meaningful_fields(&mut self, random: &mut Rng) {
        let field = |name: &str, value: &str| (name.to_owned(), value.as_bytes().to_vec());
        let of_requests = [
            field("Cookie", "a=1"),
            field("Cookie", "b=2; c=3"),
            field("Authorization", "Bearer own"),
            field("Accept-Encoding", "gzip, deflate"),
            field("X-Forwarded-Host", "b.test"),
            field("Expect", "100-continue"),
            field("X-Large", &"x".repeat(9000)),
        ];
        let of_responses = [
            field("Set-Cookie", "a=1; Path=/"),
            field("Set-Cookie", "b=2; Expires=Thu, 01 Jan 2037 00:00:00 GMT"),
            field("Content-Type", "application/json"),
            field("Location", "https://b.test/a b"),
            field("Alt-Svc", "h3=\":443\""),
            field("X-Large", &"x".repeat(40_000)),
        ];
        (self.request_fields).extend(of_requests.into_iter().filter(|_| random.u8(..5) == 0));
        (self.response_fields).extend(of_responses.into_iter().filter(|_| random.u8(..5) == 0));
        if random.u8(..4) == 0 {
            self.response_body.extend(format!("\n{SECRET}\n").bytes());
        }
        if self.response_has_body() && !self.has_length && random.u8(..3) == 0 {
            self.request_fields.push(field("TE", "trailers"));
            self.response_fields.push(field("Trailer", "x-sum, x-echo"));
            self.trailers = with_echo(vec![field("X-Sum", "1")], random);
        }
    }
}

fn pick(random: &mut Rng, words: &'static str) -> &'static str {
    random.choice(Vec::from_iter(words.split(' '))).unwrap()
}

fn target(random: &mut Rng) -> Vec<u8> {
    let mut target = b"/api/v2".to_vec();
    for _ in 0..random.u8(..3) {
        target.extend(format!("/{}", pick(random, SEGMENTS)).bytes());
    }
    target.extend(random.choice(["", "", "", "/", "//x"]).unwrap().bytes());
    for mark in ["?", "&", "&"].into_iter().take(random.usize(..4)) {
        target.extend(format!("{mark}{}", pick(random, QUERIES)).bytes());
        // A byte that is not UTF-8.
        target.extend((random.u8(..10) == 0).then_some(0xff));
    }
    target
}

fn fields(random: &mut Rng, count: usize) -> FieldList {
    let field = |index| {
        let name = match index {
            0..10 => pick(random, NAMES).to_owned(),
            _ => format!("x-field-{index}"),
        };
        (name, random.choice(VALUES).unwrap().to_vec())
    };
    (0..count).map(field).collect()
}

fn with_echo(mut fields: FieldList, random: &mut Rng) -> FieldList {
    fields.extend((random.u8(..3) == 0).then(|| ("X-Echo".into(), SECRET.into())));
    fields
}

fn body(random: &mut Rng) -> Vec<u8> {
    let sizes = [0, 1, 17, 17, 900, 4096, 16_385, 70_000];
    let mut body = vec![0; random.choice(sizes).unwrap()];
    random.fill(&mut body);
    body
}
