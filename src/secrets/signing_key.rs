//! An SSH key that signs git's commits and tags, as `ssh-keygen -Y sign -n git` does.
//!
//! What it signs starts with `SSHSIG` and the namespace `git` (OpenSSH's PROTOCOL.sshsig), so no
//! signature can serve as a login.

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::rsa::{KeyPairComponents, PublicKeyComponents};
use aws_lc_rs::signature::{self, EcdsaKeyPair, Ed25519KeyPair, RsaKeyPair};
use num_bigint::BigUint;
use ssh_key::encoding::Encode;
use ssh_key::private::{EcdsaKeypair, KeypairData, RsaKeypair};
use ssh_key::{
    Algorithm, EcdsaCurve, HashAlg, LineEnding, Mpint, PrivateKey, PublicKey, Signature, SshSig,
};

use crate::common::Secret;
use crate::protocols::git::SignableObject;

const NAMESPACE: &str = "git";

pub struct CommitSigningKey {
    public: PublicKey,
    pair: KeyPair,
}

enum KeyPair {
    Ed25519(Ed25519KeyPair),
    Ecdsa(EcdsaKeyPair),
    Rsa(RsaKeyPair),
}

impl CommitSigningKey {
    /// The error follows the secret's name, and quotes nothing.
    #[expect(clippy::disallowed_methods, reason = "the key signs here")]
    pub fn parse(secret: &Secret) -> Result<Self, &'static str> {
        let key = PrivateKey::from_openssh(secret.expose().trim()).map_err(
            |_| "is not a private key in OpenSSH's format; `ssh-keygen -t ed25519` makes one",
        )?;
        let pair = match key.key_data() {
            KeypairData::Encrypted(_) => {
                return Err(
                    "has a passphrase; remove it with `ssh-keygen -p`, or make a key just for signing",
                );
            }
            KeypairData::Ed25519(pair) => {
                let seed = pair.private.as_ref();
                Ed25519KeyPair::from_seed_and_public_key(seed, pair.public.as_ref())
                    .ok()
                    .map(KeyPair::Ed25519)
            }
            KeypairData::Ecdsa(pair) => ecdsa_pair(pair).map(KeyPair::Ecdsa),
            KeypairData::Rsa(pair) => rsa_pair(pair).map(KeyPair::Rsa),
            _ => None,
        };
        Ok(Self {
            public: key.public_key().key_data().clone().into(),
            pair: pair.ok_or(
                "is not a whole Ed25519 key, ECDSA key, or RSA key of at least 2,048 bits",
            )?,
        })
    }

    /// As in `authorized_keys`, without a comment.
    pub fn public_key(&self) -> String {
        self.public.to_string()
    }

    pub fn fingerprint(&self) -> String {
        self.public.fingerprint(HashAlg::Sha256).to_string()
    }

    /// The armoured signature.
    pub fn sign(&self, object: &SignableObject) -> Option<String> {
        let data = SshSig::signed_data(NAMESPACE, HashAlg::Sha512, object.content()).ok()?;
        let (algorithm, bytes) = match &self.pair {
            KeyPair::Ed25519(pair) => (
                Algorithm::Ed25519,
                pair.try_sign(&data).ok()?.as_ref().to_vec(),
            ),
            KeyPair::Ecdsa(pair) => {
                let fixed = pair.sign(&SystemRandom::new(), &data).ok()?;
                let mut encoded = Vec::new();
                for number in fixed.as_ref().chunks(fixed.as_ref().len() / 2) {
                    Mpint::from_bytes(number).ok()?.encode(&mut encoded).ok()?;
                }
                (self.public.algorithm(), encoded)
            }
            KeyPair::Rsa(pair) => {
                let mut bytes = vec![0; pair.public_modulus_len()];
                pair.sign(
                    &signature::RSA_PKCS1_SHA512,
                    &SystemRandom::new(),
                    &data,
                    &mut bytes,
                )
                .ok()?;
                (
                    Algorithm::Rsa {
                        hash: Some(HashAlg::Sha512),
                    },
                    bytes,
                )
            }
        };
        let (key, signature) = (
            self.public.key_data().clone(),
            Signature::new(algorithm, bytes).ok()?,
        );
        let whole = SshSig::new(key, NAMESPACE, HashAlg::Sha512, signature).ok()?;
        whole.to_pem(LineEnding::LF).ok()
    }
}

fn ecdsa_pair(pair: &EcdsaKeypair) -> Option<EcdsaKeyPair> {
    let algorithm = match pair.curve() {
        EcdsaCurve::NistP256 => &signature::ECDSA_P256_SHA256_FIXED_SIGNING,
        EcdsaCurve::NistP384 => &signature::ECDSA_P384_SHA384_FIXED_SIGNING,
        EcdsaCurve::NistP521 => &signature::ECDSA_P521_SHA512_FIXED_SIGNING,
    };
    let (private, public) = (pair.private_key_bytes(), pair.public_key_bytes());
    EcdsaKeyPair::from_private_key_and_public_key(algorithm, private, public).ok()
}

/// OpenSSH does not store the two CRT exponents.
fn rsa_pair(pair: &RsaKeypair) -> Option<RsaKeyPair> {
    let (public, private) = (pair.public(), pair.private());
    let [n, e, d, p, q, inverse] = [
        public.n(),
        public.e(),
        private.d(),
        private.p(),
        private.q(),
        private.iqmp(),
    ]
    .map(Mpint::as_bytes);
    let exponent = |prime| {
        let prime = Some(BigUint::from_bytes_be(prime)).filter(|it| it.bits() > 1)?;
        Some((BigUint::from_bytes_be(d) % (prime - 1_u8)).to_bytes_be())
    };
    let components = KeyPairComponents {
        public_key: PublicKeyComponents { n, e },
        d,
        p,
        q,
        dP: &exponent(p)?[..],
        dQ: &exponent(q)?[..],
        qInv: inverse,
    };
    RsaKeyPair::from_components(&components).ok()
}
