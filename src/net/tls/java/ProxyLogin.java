package keystile;

import static java.nio.charset.StandardCharsets.ISO_8859_1;
import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedInputStream;
import java.io.Closeable;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.net.Proxy;
import java.net.ServerSocket;
import java.net.Socket;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.file.DirectoryStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.Base64;

/**
 * A Java agent that logs in to the proxy. Neither the JDK's clients nor Maven read `proxyUser` and
 * `proxyPassword`, and `HttpClient` ignores even the default `Authenticator`. So this points the
 * proxy properties at a relay within the JVM, which adds the header.
 *
 * <p>After a change, run scripts/build-java-agent.
 */
public final class ProxyLogin {
    private static final String LOOPBACK = "127.0.0.1";
    private static final int HEADER_LIMIT = 1 << 20;
    private static final String[] SOCKET_TABLES = {"/proc/self/net/tcp6", "/proc/self/net/tcp"};

    private final String host = System.getProperty("https.proxyHost");
    private final String port = System.getProperty("https.proxyPort");
    private final String login =
            System.getProperty("https.proxyUser") + ":" + System.getProperty("https.proxyPassword");

    /** `gateway` is HOST:PORT. Another proxy, named on the command line, never gets the login. */
    public static void premain(String gateway) {
        if (!usesProxy("https", gateway) || !Files.exists(Paths.get(SOCKET_TABLES[1]))) {
            return;
        }
        try {
            ProxyLogin relay = new ProxyLogin();
            ServerSocket listener = new ServerSocket(0, 1024, InetAddress.getByName(LOOPBACK));
            spawn(() -> relay.accept(listener));
            // An exiting JVM waits 300 ms for a thread that is blocked in a system call.
            Runtime.getRuntime().addShutdownHook(new Thread(() -> close(listener)));
            for (String scheme : new String[] {"https", "http"}) {
                if (usesProxy(scheme, gateway)) {
                    System.setProperty(scheme + ".proxyHost", LOOPBACK);
                    System.setProperty(scheme + ".proxyPort", "" + listener.getLocalPort());
                }
            }
        } catch (IOException | SecurityException error) {
            // An exception here would abort a program that may need no network.
            System.err.println("keystile: Java cannot log in to the proxy: " + error);
        }
    }

    private static boolean usesProxy(String scheme, String gateway) {
        String host = System.getProperty(scheme + ".proxyHost");
        return (host + ":" + System.getProperty(scheme + ".proxyPort")).equals(gateway);
    }

    private void accept(ServerSocket listener) {
        while (!listener.isClosed()) {
            try {
                Socket client = listener.accept();
                spawn(() -> relay(client));
            } catch (IOException closedOrOutOfDescriptors) {
                Thread.yield();
            }
        }
    }

    private void relay(Socket accepted) {
        try (Socket client = accepted; Socket gateway = new Socket(Proxy.NO_PROXY)) {
            if (!isFromThisProcess(client)) {
                return;
            }
            InputStream request = new BufferedInputStream(client.getInputStream());
            byte[] headers = withLogin(readHeaders(request));
            gateway.connect(new InetSocketAddress(host, Integer.parseInt(port)));
            gateway.setTcpNoDelay(true);
            client.setTcpNoDelay(true);
            gateway.getOutputStream().write(headers);
            spawn(() -> copy(request, gateway));
            copy(gateway.getInputStream(), client);
        } catch (IOException error) {
            System.err.println("keystile: no connection to the proxy: " + error);
        }
    }

    /** Every user of the machine can reach a loopback port, and none may borrow the login. */
    private static boolean isFromThisProcess(Socket client) throws IOException {
        String from = endpoint(client.getInetAddress(), client.getPort());
        String to = endpoint(client.getLocalAddress(), client.getLocalPort());
        // A table that changes while it is read can skip a row.
        for (int attempt = 0; attempt < 3; attempt++) {
            for (String name : SOCKET_TABLES) {
                Path table = Paths.get(name);
                if (!Files.exists(table)) {
                    continue;
                }
                for (String line : Files.readAllLines(table)) {
                    String[] row = line.trim().split(" +");
                    // The IPv6 table has them as IPv4-mapped addresses.
                    if (row[1].endsWith(from) && row[2].endsWith(to) && hasSocket(row[9])) {
                        return true;
                    }
                }
            }
        }
        return false;
    }

    /** As proc_net(5) writes an IPv4 address and port. */
    private static String endpoint(InetAddress address, int port) {
        int word = ByteBuffer.wrap(address.getAddress()).order(ByteOrder.nativeOrder()).getInt();
        return String.format("%08X:%04X", word, port);
    }

    private static boolean hasSocket(String inode) throws IOException {
        try (DirectoryStream<Path> descriptors = Files.newDirectoryStream(Paths.get("/proc/self/fd"))) {
            for (Path descriptor : descriptors) {
                try {
                    if (Files.readSymbolicLink(descriptor).toString().equals("socket:[" + inode + "]")) {
                        return true;
                    }
                } catch (IOException closedMeanwhile) {
                    continue;
                }
            }
        }
        return false;
    }

    private static String readHeaders(InputStream request) throws IOException {
        StringBuilder text = new StringBuilder();
        while (text.indexOf("\r\n\r\n", text.length() - 4) < 0) {
            int next = request.read();
            if (next < 0 || text.length() > HEADER_LIMIT) {
                throw new IOException("the request's headers do not end");
            }
            text.append((char) next);
        }
        return text.toString();
    }

    private byte[] withLogin(String headers) {
        String added = "Proxy-Authorization: Basic " + Base64.getEncoder().encodeToString(login.getBytes(UTF_8));
        if (!headers.startsWith("CONNECT ")) {
            // Only a connection's first request gets the login.
            added += "\r\nConnection: close";
        }
        String others = headers.replaceAll("(?i)\r\nProxy-Authorization:[^\r]*", "");
        return others.replaceFirst("\r\n", "\r\n" + added + "\r\n").getBytes(ISO_8859_1);
    }

    private static void copy(InputStream from, Socket to) {
        try {
            OutputStream output = to.getOutputStream();
            byte[] buffer = new byte[64 << 10];
            for (int count; (count = from.read(buffer)) >= 0; ) {
                output.write(buffer, 0, count);
            }
            to.shutdownOutput();
        } catch (IOException broken) {
            close(to);
        }
    }

    private static void spawn(Runnable task) {
        Thread thread = new Thread(task, "keystile-proxy-login");
        thread.setDaemon(true);
        thread.start();
    }

    private static void close(Closeable socket) {
        try {
            socket.close();
        } catch (IOException nothingToLose) {
            return;
        }
    }
}
