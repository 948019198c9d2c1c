//! The rules as a script for nft. Only numbers are ever filled in.

use std::fmt::Display;
use std::num::NonZeroU16;

/// The bit of the connection mark that identifies the gateway's own connections.
const MARK: &str = "0x00100000";

pub struct FirewallRules {
    pub confine: ConfinedUsers,
    pub transparent_port: NonZeroU16,
    pub dns_port: NonZeroU16,
    pub inbound_ports: Vec<NonZeroU16>,
}

pub enum ConfinedUsers {
    /// Every user but this one, in the sandbox's own namespace, where local listeners are confined
    /// too.
    AllBut(u32),
    /// Only these users, on a shared host, where any local service might be a way out.
    Only {
        uids: Vec<u32>,
        local_ports: Vec<NonZeroU16>,
    },
}

impl FirewallRules {
    pub fn script(&self) -> String {
        let (transparent, dns) = (self.transparent_port, self.dns_port);
        let (confined, sort, local) = match &self.confine {
            ConfinedUsers::AllBut(gateway) => (
                // This also redirects packets that have no owner.
                format!("meta skuid {gateway} return\n\t\tgoto to_gateway"),
                namespace_filter_rules(*gateway),
                "# Docker's name server also listens on a high port, and forwards.
		ip daddr 127.0.0.11 goto refuse
		accept"
                    .to_owned(),
            ),
            ConfinedUsers::Only { uids, local_ports } => (
                format!("meta skuid {} goto to_gateway", set(uids)),
                format!("meta skuid {} goto confined", set(uids)),
                format!(
                    "ct direction reply accept
		tcp dport {} accept
		udp dport {dns} accept
		goto refuse",
                    set(local_ports.iter().chain([&transparent, &dns]))
                ),
            ),
        };
        let inbound = match self.inbound_ports.as_slice() {
            [] => String::new(),
            ports => format!("ct direction reply tcp sport {} accept\n\t\t", set(ports)),
        };
        format!(
            "# Naming the table first lets it be deleted whether or not it was there.
table inet keystile
delete table inet keystile

table inet keystile {{
	# Ahead of the usual NAT priority, so that no other table steers a connection first.
	chain steer {{
		type nat hook output priority -110; policy accept;
		{confined}
	}}

	chain to_gateway {{
		meta l4proto {{ tcp, udp }} th dport 53 redirect to :{dns}
		oif lo return
		meta l4proto tcp redirect to :{transparent}
	}}

	chain sort {{
		type filter hook output priority 0; policy accept;
		{sort}
	}}

	chain confined {{
		oif lo goto local
		# At this hook a redirected packet still shows its first interface.
		ip daddr 127.0.0.1 goto local
		ip6 daddr ::1 goto local
		{inbound}goto refuse
	}}

	chain local {{
		{local}
	}}

	chain refuse {{
		meta l4proto tcp reject with tcp reset
		reject with icmpx admin-prohibited
	}}

	# A socket that is bound to an interface can send to a loopback address through it.
	chain leave {{
		type filter hook postrouting priority 0; policy accept;
		oif != lo ip daddr 127.0.0.1 drop
		oif != lo ip6 daddr ::1 drop
	}}
}}
"
        )
    }
}

/// No rule accepts a packet merely for being on an established connection: the sandbox could bind
/// the port of a DNS query that the gateway has just finished, and continue that flow.
fn namespace_filter_rules(gateway: u32) -> String {
    format!(
        "meta skuid {gateway} ct mark set ct mark | {MARK} accept
		meta skuid != {gateway} goto confined
		# What is left has no owner: the last packets of a closed socket, and the kernel's own.
		meta l4proto tcp ct mark & {MARK} != 0 accept
		icmpv6 type {{ nd-neighbor-solicit, nd-neighbor-advert, nd-router-solicit }} accept
		goto confined"
    )
}

fn set(items: impl IntoIterator<Item = impl Display>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    format!("{{ {} }}", items.join(", "))
}
