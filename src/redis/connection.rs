//! Connects to one server or to a Redis Cluster, whichever the address turns out to be.

use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, FromRedisValue, RedisResult, ScriptInvocation,
    TlsCertificates,
};

use crate::config::Cluster;

pub enum RedisConnection {
    Single(MultiplexedConnection),
    Sharded(ClusterConnection),
}

/// The caller bounds every wait, so the client's own short timeouts are off.
pub async fn open(config: &Cluster) -> RedisResult<(Client, RedisConnection)> {
    let tcp = TcpSettings::default().set_nodelay(true);
    let mut info = config.redis.info.clone().set_tcp_settings(tcp.clone());
    if let Some(password) = &config.password {
        let password = String::from_utf8_lossy(password.secret.bytes());
        let login = info.redis_settings().clone().set_password(password);
        info = info.set_redis_settings(login);
    }
    let certificates = config.redis.is_tls().then(|| certificates(config));
    let client = match certificates.clone() {
        Some(certificates) => Client::build_with_tls(info.clone(), certificates)?,
        None => Client::open(info.clone())?,
    };
    let untimed =
        AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
    let mut single = client.get_multiplexed_async_connection_with_config(&untimed).await?;

    // If the user may not run INFO, assume a single server.
    let about = redis::cmd("INFO").arg("cluster").query_async::<String>(&mut single).await;
    if !about.is_ok_and(|about| about.contains("cluster_enabled:1")) {
        return Ok((client, RedisConnection::Single(single)));
    }
    let mut nodes = ClusterClient::builder([info]).tcp_settings(tcp);
    if let Some(certificates) = certificates {
        nodes = nodes.certs(certificates);
    }
    Ok((client, RedisConnection::Sharded(nodes.build()?.get_async_connection().await?)))
}

fn certificates(config: &Cluster) -> TlsCertificates {
    let own = config.cert.as_ref().zip(config.key.as_ref());
    TlsCertificates {
        root_cert: config.ca.as_ref().map(|file| file.bytes().to_vec()),
        client_tls: own.map(|(cert, key)| ClientTlsConfig {
            client_cert: cert.bytes().to_vec(),
            client_key: key.bytes().to_vec(),
        }),
    }
}

impl RedisConnection {
    pub async fn run<T: FromRedisValue>(&self, script: &ScriptInvocation<'_>) -> RedisResult<T> {
        match self {
            Self::Single(connection) => script.invoke_async(&mut connection.clone()).await,
            Self::Sharded(connection) => script.invoke_async(&mut connection.clone()).await,
        }
    }
}
